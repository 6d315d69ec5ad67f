//go:build e2e

// Package flows_test looks into the fast path of a running node as an operator does, and runs the manual's commands.
package flows_test

import (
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

// operator runs commands on node1.
type operator struct {
	labtest.T
	*lab.Member
}

func (n operator) shunt(args ...string) string {
	n.Helper()
	return labtest.Value(n.Shunt(n.Deadline(), args...))(n)
}

func (n operator) talkers(args ...string) []diagnose.Talker {
	n.Helper()
	var listed struct{ Flows []diagnose.Talker }
	n.Must(json.Unmarshal([]byte(n.shunt(append([]string{"flows", "--json"}, args...)...)), &listed))
	return listed.Flows
}

// awaitSenders waits until exactly these ports have a flow, in this order.
func (n operator) awaitSenders(want ...string) (talkers []diagnose.Talker) {
	n.Helper()
	n.Await(func() error {
		var got []string
		talkers = n.talkers()
		for _, talker := range talkers {
			got = append(got, talker.From.String())
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("flows come from %v, want %v", got, want)
		}
		return nil
	})
	return talkers
}

// stream sends a datagram every few milliseconds until the test ends.
func (n operator) stream(from *lab.VM, to net.Addr, size int) {
	conn, err := from.Dial(n.Deadline(), "udp", to.String())
	n.Must(err)
	go func() {
		defer conn.Close()
		for ticks := time.Tick(5 * time.Millisecond); n.Context().Err() == nil; <-ticks {
			_, _ = conn.Write(make([]byte, size))
		}
	}()
}

func TestLookingIntoTheFastPath(t *testing.T) {
	cluster := labtest.NewCluster(t, topology, lab.Options{Accelerate: true, L2Population: true})
	n := operator{cluster.T, cluster.Here}
	sink, err := cluster.VM("far").ListenPacket("udp", "10.1.0.12:5001")
	n.Must(err)
	defer sink.Close()
	n.stream(cluster.VM("loud"), sink.LocalAddr(), 1000)
	n.stream(cluster.VM("quiet"), sink.LocalAddr(), 20)
	step := func(name string, run func(operator)) {
		cluster.Stage(name, func(c labtest.Cluster) { run(operator{c.T, c.Here}) })
	}

	step("top talkers come first", func(n operator) {
		top := n.awaitSenders("loud", "quiet")[0]
		if top.To != (diagnose.FlowEnd{Tunnel: "vxlan", Peer: netip.MustParseAddr("10.91.0.2"), VNI: 5001}) ||
			top.Destination.String() != "10.1.0.12:5001" ||
			top.Packets == 0 || top.Bytes < 1000*(top.Packets-1) || top.BitsPerSecond < 8*1000*(top.PacketsPerSecond-2) {
			n.Errorf("got %+v", top)
		}
		n.Await(func() error {
			table := n.shunt("flows", "--port", "10.1.0.13")
			if !regexp.MustCompile(`quiet +10.91.0.2 vni 5001 +udp`).MatchString(table) || strings.Contains(table, "loud") {
				return fmt.Errorf("got\n%s", table)
			}
			return nil
		})
	})

	step("a watch repeats", func(n operator) {
		watch, err := n.Start("watch", labtest.Binary(n), "flows", "--watch")
		n.Must(err)
		n.Await(func() error {
			if strings.Count(watch.Log(), "PACKETS/S") < 2 {
				return fmt.Errorf("got\n%s", watch.Log())
			}
			return nil
		})
		n.Must(watch.Stop(n.Deadline()))
	})

	step("one port at a time", func(n operator) {
		n.shunt("fastpath", "off", "--port", "loud")
		if talkers := n.talkers("--port", "loud"); len(talkers) != 0 {
			n.Errorf("a port that is off has flows: %+v", talkers)
		}
		n.awaitSenders("quiet")

		n.shunt("fastpath", "off")
		n.shunt("fastpath", "on", "--port", "lo")
		n.awaitSenders("loud")
		n.L2.Kill()
		n.Must(n.L2.Start(n.Deadline()))
		n.Must(n.Sync(n.Deadline()))
		n.awaitSenders("loud")
		if status := n.shunt("status"); !strings.Contains(status, "only ports chosen by") {
			n.Errorf("status gives no reason:\n%s", status)
		}

		n.shunt("fastpath", "on")
		n.awaitSenders("loud", "quiet")
	})

	step("the commands of the manual", func(n operator) {
		n.runBlocks("../../docs/internals/fastpath.md")
		n.runBlocks("../../README.md")
	})
}

// runBlocks runs each command of a page's "console" blocks. It must print every word that the page shows for it in
// double quotes or in capitals: those are field names and headings, whereas figures differ from run to run.
func (n operator) runBlocks(page string) {
	text, err := os.ReadFile(page)
	n.Must(err)
	ran := 0
	for _, block := range regexp.MustCompile("(?s)```console\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
		for _, example := range strings.Split("\n"+block[1], "\n# ")[1:] {
			command, shown, _ := strings.Cut(strings.ReplaceAll(example, "|\n", "|"), "\n")
			n.Await(func() error {
				output, err := n.Run(n.Deadline(), "bash", "-o", "pipefail", "-c", `shunt() { "$0" "$@"; }; `+command, labtest.Binary(n))
				n.Must(err)
				for _, word := range regexp.MustCompile(`"[a-z_]+"|\b[A-Z]{4,}\b`).FindAllString(shown, -1) {
					if !strings.Contains(output, word) {
						return fmt.Errorf("%s: `%s` does not print %s:\n%s", page, command, word, output)
					}
				}
				return nil
			})
			n.Log(command)
			ran++
		}
	}
	if ran == 0 {
		n.Errorf("%s has no commands", page)
	}
}
