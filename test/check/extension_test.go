//go:build e2e

package check

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const twoPorts = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
security_groups:
  - {name: open, rules: [{direction: egress}, {direction: ingress}]}
ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [open]}
  - {name: web, node: node1, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [open]}
`

// buildWithToy builds shunt as the author of an extension would leave it: with one more file, and a line in the list.
func buildWithToy(t *testing.T) (binary string) {
	command, scratch := labtest.Value(filepath.Abs("../../cmd/shunt"))(t), t.TempDir()
	write := func(name string, content []byte) string {
		labtest.Must(t, os.WriteFile(filepath.Join(scratch, name), content, 0o600))
		return filepath.Join(scratch, name)
	}
	const end = "\treturn list\n"
	list := string(labtest.Value(os.ReadFile(filepath.Join(command, "extensions.go")))(t))
	labtest.Must(t, labtest.Contains(list, end))
	overlay := map[string]map[string]string{"Replace": {
		filepath.Join(command, "toy.go"):        labtest.Value(filepath.Abs("testdata/toy.go"))(t),
		filepath.Join(command, "extensions.go"): write("extensions.go", []byte(strings.Replace(list, end, "\tadd(true, toy{})\n"+end, 1))),
	}}
	binary = filepath.Join(scratch, "shunt")
	overlayPath := write("overlay.json", labtest.Value(json.Marshal(overlay))(t))
	if output, err := exec.Command("go", "build", "-buildvcs=false", "-overlay", overlayPath, "-o", binary, command).CombinedOutput(); err != nil {
		t.Fatalf("build shunt with the toy extension: %v\n%s", err, output)
	}
	return binary
}

func TestAnExtensionInOneFile(t *testing.T) {
	const silence = 300 * time.Millisecond
	binary := buildWithToy(t)
	// The lease is the longest that there is, so that it does not end by itself while a change is applied.
	c := labtest.NewCluster(t, twoPorts, lab.Options{Accelerate: true, Lease: 8 * time.Second})
	label := func(c labtest.Cluster, id string) {
		c.Exec("ovs-vsctl", "set", "Interface", "tapclient", "external_ids:"+id)
	}
	client := func(c labtest.Cluster) admin.Port { return c.AwaitPort("client", admin.PortUp) }
	probes := map[int]*labtest.Probe{}
	for _, port := range []int{7001, 7002, 7003} {
		c.Serve(c.At("web"), "web", port, "udp")
		probes[port] = labtest.Value(c.Probe(c.At("client"), "udp", fmt.Sprint("10.1.0.12:", port), labtest.Patience))(t)
	}
	expectDenied := func(c labtest.Cluster, port int) {
		c.Helper()
		if err := probes[port].ExchangeWithin(silence); !errors.Is(err, os.ErrDeadlineExceeded) {
			c.Errorf("a datagram to the denied port %d ends with %v, want a time-out", port, err)
		}
	}
	awaitHits := func(c labtest.Cluster, port int) {
		c.Helper()
		c.AwaitThat("the flow is accelerated", func() error {
			const datagrams = 5
			before := client(c).Hits
			for range datagrams {
				c.Must(probes[port].Exchange())
			}
			if after := client(c); after.Hits < before+datagrams {
				return fmt.Errorf("from %d hits to %+v", before, after.Acceleration)
			}
			return nil
		})
	}

	c.Stage("check lists its flow", func(c labtest.Cluster) {
		label(c, "toy-deny=7001")
		var checkup diagnose.Checkup
		c.Must(json.Unmarshal([]byte(c.Exec(append([]string{binary}, strings.Fields("check --diff --json"+agentFlags)...)...)), &checkup))
		if len(checkup.Changes) != 1 || checkup.Changes[0].Action != model.Add || checkup.Changes[0].Kind != "flow" {
			c.Fatalf("want one more flow, got %+v", checkup.Changes)
		}
		c.Must(labtest.Contains(checkup.Changes[0].Text, "udp", "7001", "actions=drop"))
	})
	c.Stage("the port stays slow without a verdict", func(c labtest.Cluster) {
		c.Must(c.Here.L2.Stop(c.Deadline()))
		c.Here.L2.Binary = binary
		c.Must(c.Here.L2.Start(c.Deadline()))
		c.Must(c.Sync(c.Deadline()))
		expectDenied(c, 7001)
		before := c.Status(c.Here).FastPath.Hits
		for range 10 {
			c.Must(probes[7002].Exchange())
		}
		c.Must(labtest.Equal(c.Status(c.Here).FastPath.Hits, before))
		c.Must(labtest.Equal(client(c).Acceleration, admin.Acceleration{Reason: model.Verdict{}.Reason()}))
		c.Must(labtest.Equal(c.AwaitPort("web", admin.PortUp).Accelerated, true))
	})
	c.Stage("its verdict accelerates the port", func(c labtest.Cluster) {
		label(c, "toy-fast=true")
		awaitHits(c, 7002)
		expectDenied(c, 7001)
	})
	c.Stage("one more flow ends the port's leases", func(c labtest.Cluster) {
		awaitHits(c, 7002)
		label(c, `toy-deny="7001 7002"`)
		c.Await(func() error { return labtest.Contains(c.Exec("ovs-ofctl", "dump-flows", "br-int"), "tp_dst=7002") })
		c.Must(c.Sync(c.Deadline()))
		expectDenied(c, 7002)
		awaitHits(c, 7003)
		expectDenied(c, 7002)
	})
}
