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
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/load"
)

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

// installNeutronUser gives a node an /etc of its own, and what the stock packages and systemd would have set up.
const installNeutronUser = `
mkdir /run/etc.upper /run/etc.work
mount -n -t overlay -o lowerdir=/etc,upperdir=/run/etc.upper,workdir=/run/etc.work etc /etc
getent passwd neutron || useradd --system --no-log-init neutron
mkdir -p /etc/neutron
install -d -o neutron -g neutron ` + stateDir + `
chmod 700 /sys/fs/bpf`

// freshNodes is two nodes with a VM each, on which no agent has ever run. The router belongs on the first.
type freshNodes struct {
	labtest.T
	*lab.Lab
	nodes []*lab.Node
	vms   []*lab.VM
	// flows counts those opened, so that each gets its own port.
	flows uint16
}

func newFreshNodes(t testing.TB) *freshNodes { return newFreshNodesFor(t, model.OVSFirewall) }

func newFreshNodesFor(t testing.TB, firewall model.Firewall) *freshNodes {
	s := &freshNodes{T: labtest.For(t), Lab: labtest.New(t)}
	for i := range byte(2) {
		node, err := s.AddNode(t.Context(), fmt.Sprint("node", i+1), netip.Addr{})
		labtest.Must(t, err)
		labtest.Must(t, node.WriteFile(lab.TopologyPath, topology))
		labtest.Must(t, node.WriteFile(lab.ConfigPath, fmt.Sprintf(config, node.Name, node.Datapath, node.LocalIP)))
		labtest.For(t).Shell(node.Namespace, installNeutronUser)
		vm, err := node.Plug(t.Context(), lab.VMSpec{
			Port: model.PortID(node.Name), MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, i + 1},
			Addresses: []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 1, 0, 11 + i}), 24)},
			Hybrid:    firewall == model.HybridFirewall,
			Gateways:  []netip.Addr{netip.MustParseAddr("10.1.0.1")},
		})
		labtest.Must(t, err)
		s.nodes, s.vms = append(s.nodes, node), append(s.vms, vm)
	}
	return s
}

func expectFailure(t testing.TB, process *lab.Process, cause string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	defer cancel()
	if status, err := process.Wait(ctx); status != 1 {
		t.Fatalf("%s ended with status %d (%v), want 1", process, status, err)
	}
	labtest.Must(t, labtest.Matches(process.Log(), cause))
}

// expectAcceleration checks that TCP takes the fast path between the nodes, and through the router.
func (s *freshNodes) expectAcceleration() {
	s.Helper()
	s.AwaitThat("the router is accelerated", func() error {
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
func (s *freshNodes) expectTraffic(from *lab.Namespace, to netip.Addr, accelerated bool) {
	s.Helper()
	var requests *load.Generator
	s.AwaitThat(from.Name+" reaches "+to.String(), func() (err error) {
		s.flows++
		requests, err = load.Open(s.Context(), load.Requests,
			load.Path{Client: from, Server: s.vms[0].Namespace, Target: netip.AddrPortFrom(to, 7000+s.flows)})
		return err
	})
	defer requests.Close()
	if !accelerated {
		return
	}
	s.AwaitThat("both directions hit the fast path", func() error {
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
func (s *freshNodes) procStatus(daemon string) string {
	s.Helper()
	return s.Shell(s.nodes[0].Namespace, `cat /proc/$(cat "$1")/status`, stateDir+"/external/pids/r1.pid."+daemon)
}

// hasCapabilities matches /proc/PID/status of a process that runs as neutron with exactly that mask.
func hasCapabilities(t testing.TB, host *lab.Host, status string, mask uint64) error {
	t.Helper()
	uid := labtest.For(t).Shell(host.Namespace, "printf %s $(id -u neutron)")
	return labtest.Matches(status, fmt.Sprintf(`(?s)\nUid:(\t%s){4}\n.*\nCapPrm:\t%016x\nCapEff:\t%016[2]x\n`, uid, mask))
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	labtest.Must(t, err)
	return string(text)
}
