//go:build e2e

// Package packaging tests what "make install" and "make deb" deliver, and the agents under the conditions of their
// systemd units and container recipes.
package packaging

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/load"
)

// patience bounds each wait. It allows for a busy machine.
const patience = 2 * time.Minute

const topology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24, "fd00:1::/64"]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
security_groups:
  - {name: open, rules: [{direction: egress}, {direction: ingress}]}
ports:
  - {name: node1, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.1.0.11], security_groups: [open]}
  - {name: node2, network: blue, node: node2, mac: "fa:16:3e:00:00:02", addresses: [10.1.0.12], security_groups: [open]}
routers:
  - name: r1
    node: node1
    interfaces: [{network: blue, addresses: [10.1.0.1, "fd00:1::1"]}]
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips: [{address: 203.0.113.11, fixed_ip: 10.1.0.11}]
`

var floatingIP = netip.MustParseAddr("203.0.113.11")

const stateDir = lab.StateDir + "/neutron"

const config = `[DEFAULT]
host = %s
state_path = ` + stateDir + `
[ovs]
datapath_type = %s
local_ip = %s
bridge_mappings = external:` + lab.ExternalBridge + `
[agent]
tunnel_types = vxlan
`

// site is two nodes with a VM each, on which no agent has ever run. The router belongs on the first.
type site struct {
	*testing.T
	*lab.Lab
	nodes []*lab.Node
	vms   []*lab.VM
	// flows counts those opened, so that each gets its own port.
	flows uint16
}

func newSite(t *testing.T) *site { return newSiteFor(t, model.OVSFirewall) }

func newSiteFor(t *testing.T, firewall model.Firewall) *site {
	s := &site{T: t, Lab: labtest.New(t)}
	for i := range byte(2) {
		node, err := s.AddNode(t.Context(), fmt.Sprint("node", i+1), netip.Addr{})
		check(t, err)
		check(t, node.WriteFile(lab.TopologyPath, topology))
		check(t, node.WriteFile(lab.ConfigPath, fmt.Sprintf(config, node.Name, node.Datapath, node.LocalIP)))
		// systemd keeps the BPF file system to root.
		shell(t, node.Host, "chmod 700 /sys/fs/bpf; install -d -o neutron -g neutron "+stateDir)
		vm, err := node.Plug(t.Context(), lab.VMSpec{
			Port: model.PortID(node.Name), MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, i + 1},
			Addresses: []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 1, 0, 11 + i}), 24)},
			Hybrid:    firewall == model.HybridFirewall,
			Gateways:  []netip.Addr{netip.MustParseAddr("10.1.0.1")},
		})
		check(t, err)
		s.nodes, s.vms = append(s.nodes, node), append(s.vms, vm)
	}
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// shell runs a script on a host and returns what it printed.
func shell(t *testing.T, host *lab.Host, script string, args ...string) string {
	t.Helper()
	output, err := host.Run(t.Context(), append([]string{"sh", "-ec", script, "sh"}, args...)...)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return output
}

func await(t *testing.T, what string, condition func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := lab.Await(ctx, condition); err != nil {
		t.Fatalf("wait until %s: %v", what, err)
	}
}

func matches(text, pattern string) error {
	if !regexp.MustCompile(pattern).MatchString(text) {
		return fmt.Errorf("nothing matches %q in:\n%s", pattern, text)
	}
	return nil
}

func expectFailure(t *testing.T, process *lab.Process, cause string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if status, err := process.Wait(ctx); status != 1 {
		t.Fatalf("%s ended with status %d (%v), want 1", process, status, err)
	}
	check(t, matches(process.Log(), cause))
}

// expectAcceleration checks that TCP takes the fast path between the nodes, and through the router.
func (s *site) expectAcceleration() {
	s.Helper()
	await(s.T, "the router is accelerated", func() error {
		status, err := s.nodes[0].RoutingStatus(s.Context())
		if err == nil && (!status.Sync.InSync || len(status.Routers) != 1 || !status.Routers[0].Accelerated || status.Routers[0].Reason != "") {
			return fmt.Errorf("%+v", status)
		}
		return err
	})
	s.expectTraffic(s.vms[1].Namespace, s.vms[0].IPv4(), true)
	s.expectTraffic(s.Outside, floatingIP, true)
}

// expectTraffic sends requests to the first VM.
func (s *site) expectTraffic(from *lab.Namespace, to netip.Addr, accelerated bool) {
	s.Helper()
	var requests *load.Generator
	await(s.T, from.Name+" reaches "+to.String(), func() (err error) {
		s.flows++
		requests, err = load.Open(s.Context(), load.Requests,
			load.Path{Client: from, Server: s.vms[0].Namespace, Target: netip.AddrPortFrom(to, 7000+s.flows)})
		return err
	})
	defer requests.Close()
	if !accelerated {
		return
	}
	await(s.T, "both directions hit the fast path", func() error {
		before, beforeErr := s.nodes[0].SwitchStatus(s.Context())
		sample, sendErr := requests.Run(s.Context(), 100*time.Millisecond)
		after, afterErr := s.nodes[0].SwitchStatus(s.Context())
		if err := errors.Join(beforeErr, sendErr, afterErr); err != nil {
			return err
		}
		if hits := int(after.FastPath.Hits - before.FastPath.Hits); 2*hits <= 3*sample.Operations {
			return fmt.Errorf("%d hits for %d requests: %+v", hits, sample.Operations, after)
		}
		return nil
	})
}

// procStatus returns /proc/PID/status of the router's haproxy or radvd, as the node sees it.
func (s *site) procStatus(daemon string) string {
	s.Helper()
	return shell(s.T, s.nodes[0].Host, `cat /proc/$(cat "$1")/status`, stateDir+"/external/pids/r1.pid."+daemon)
}

// hasCapabilities matches /proc/PID/status of a process that runs as neutron with exactly that mask.
func hasCapabilities(t *testing.T, host *lab.Host, status string, mask uint64) error {
	t.Helper()
	uid := shell(t, host, "printf %s $(id -u neutron)")
	return matches(status, fmt.Sprintf(`(?s)\nUid:(\t%s){4}\n.*\nCapPrm:\t%016x\nCapEff:\t%016[2]x\n`, uid, mask))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}
