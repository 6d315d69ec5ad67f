//go:build e2e

// Package flows_test looks into the fast path of a running node as an operator does, and runs the manual's commands.
package flows_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"shunt/agent/diagnose"
	"shunt/lab"
	"shunt/lab/labtest"
)

const topology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 5001}
security_groups:
  - name: open
    rules: [{direction: egress}, {direction: ingress}]
ports:
  - {name: loud, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.1.0.11], security_groups: [open]}
  - {name: quiet, network: blue, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.1.0.13], security_groups: [open]}
  - {name: far, network: blue, node: node2, mac: "fa:16:3e:00:00:03", addresses: [10.1.0.12], security_groups: [open]}
`

type node struct {
	*lab.Member
	t   *testing.T
	ctx context.Context
}

func (n node) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n node) shunt(args ...string) string {
	n.t.Helper()
	output, err := n.Shunt(n.ctx, args...)
	n.must(err)
	return output
}

func (n node) talkers(args ...string) []diagnose.Talker {
	n.t.Helper()
	var listed struct{ Flows []diagnose.Talker }
	n.must(json.Unmarshal([]byte(n.shunt(append([]string{"flows", "--json"}, args...)...)), &listed))
	return listed.Flows
}

// awaitSenders waits until exactly these ports have a flow, in this order.
func (n node) awaitSenders(want ...string) (talkers []diagnose.Talker) {
	n.t.Helper()
	n.must(lab.Await(n.ctx, func() error {
		var got []string
		talkers = n.talkers()
		for _, talker := range talkers {
			got = append(got, talker.From.String())
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("flows come from %v, want %v", got, want)
		}
		return nil
	}))
	return talkers
}

// stream sends a datagram every few milliseconds until the test ends.
func (n node) stream(from *lab.VM, to net.Addr, size int) {
	conn, err := from.Dial(n.ctx, "udp", to.String())
	n.must(err)
	go func() {
		defer conn.Close()
		for ticks := time.Tick(5 * time.Millisecond); n.ctx.Err() == nil; <-ticks {
			_, _ = conn.Write(make([]byte, size))
		}
	}()
}

func TestLookingIntoTheFastPath(t *testing.T) {
	cluster := labtest.Deploy(t, topology, lab.Options{Accelerate: true, L2Population: true})
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	n := node{cluster.Member("node1"), t, ctx}
	sink, err := cluster.VM("far").ListenPacket("udp", "10.1.0.12:5001")
	n.must(err)
	defer sink.Close()
	n.stream(cluster.VM("loud"), sink.LocalAddr(), 1000)
	n.stream(cluster.VM("quiet"), sink.LocalAddr(), 20)
	step := func(name string, run func(node)) {
		if !t.Run(name, func(t *testing.T) { run(node{n.Member, t, ctx}) }) {
			t.FailNow()
		}
	}

	step("top talkers come first", func(n node) {
		top := n.awaitSenders("loud", "quiet")[0]
		if top.To != (diagnose.FlowEnd{Peer: netip.MustParseAddr("10.91.0.2"), VNI: 5001}) || top.Destination.String() != "10.1.0.12:5001" ||
			top.Packets == 0 || top.Bytes < 1000*(top.Packets-1) || top.BitsPerSecond < 8*1000*(top.PacketsPerSecond-2) {
			n.t.Errorf("got %+v", top)
		}
		n.must(lab.Await(n.ctx, func() error {
			table := n.shunt("flows", "--port", "10.1.0.13")
			if !regexp.MustCompile(`quiet +10.91.0.2 vni 5001 +udp`).MatchString(table) || strings.Contains(table, "loud") {
				return fmt.Errorf("got\n%s", table)
			}
			return nil
		}))
	})

	step("a watch repeats", func(n node) {
		watch, err := n.Start("watch", labtest.Binary(n.t), "flows", "--watch")
		n.must(err)
		n.must(lab.Await(n.ctx, func() error {
			if strings.Count(watch.Log(), "PACKETS/S") < 2 {
				return fmt.Errorf("got\n%s", watch.Log())
			}
			return nil
		}))
		n.must(watch.Stop(n.ctx))
	})

	step("one port at a time", func(n node) {
		n.shunt("fastpath", "off", "--port", "loud")
		if talkers := n.talkers("--port", "loud"); len(talkers) != 0 {
			n.t.Errorf("a port that is off has flows: %+v", talkers)
		}
		n.awaitSenders("quiet")

		n.shunt("fastpath", "off")
		n.shunt("fastpath", "on", "--port", "lo")
		n.awaitSenders("loud")
		n.L2.Kill()
		n.must(n.L2.Start(n.ctx))
		n.must(n.Sync(n.ctx))
		n.awaitSenders("loud")
		if status := n.shunt("status"); !strings.Contains(status, "only ports chosen by") {
			n.t.Errorf("status gives no reason:\n%s", status)
		}

		n.shunt("fastpath", "on")
		n.awaitSenders("loud", "quiet")
	})

	step("the commands of the manual", func(n node) {
		n.runBlocks("../../docs/bpftool.md")
		n.runBlocks("../../README.md")
	})
}

// runBlocks runs each command of a page's "console" blocks. It must print every word that the page shows for it in
// double quotes or in capitals: those are field names and headings, whereas figures differ from run to run.
func (n node) runBlocks(page string) {
	text, err := os.ReadFile(page)
	n.must(err)
	ran := 0
	for _, block := range regexp.MustCompile("(?s)```console\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
		for _, example := range strings.Split("\n"+block[1], "\n# ")[1:] {
			command, shown, _ := strings.Cut(strings.ReplaceAll(example, "|\n", "|"), "\n")
			n.must(lab.Await(n.ctx, func() error {
				output, err := n.Run(n.ctx, "bash", "-o", "pipefail", "-c", `shunt() { "$0" "$@"; }; `+command, labtest.Binary(n.t))
				n.must(err)
				for _, word := range regexp.MustCompile(`"[a-z_]+"|\b[A-Z]{4,}\b`).FindAllString(shown, -1) {
					if !strings.Contains(output, word) {
						return fmt.Errorf("%s: `%s` does not print %s:\n%s", page, command, word, output)
					}
				}
				return nil
			}))
			n.t.Log(command)
			ran++
		}
	}
	if ran == 0 {
		n.t.Errorf("%s has no commands", page)
	}
}
