//go:build e2e && guest

package traffic_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/policy"
	"shunt/flows"
	"shunt/lab/labtest"
)

func (c cloud) shownToOperators() {
	node := c.Member("node1")
	prints := func(pattern string, args ...string) error {
		output, err := node.Shunt(c.Deadline(), args...)
		if err = labtest.Matches(fmt.Sprint(output, err), pattern); err != nil {
			return fmt.Errorf("shunt %s: %w", strings.Join(args, " "), err)
		}
		return nil
	}
	const clientsRule = `rule clients-0 of security group clients \(egress of port client\)`
	for server, shown := range map[string]string{"near": "near [clients-0 servers-0]", "far": "10.91.0.2 vni 100 [clients-0]"} {
		// The first connection gives the path its lease, and lets the later ones open.
		c.Await(func() error {
			f := c.open("tcp", server)
			c.Must(f.exchange(2))
			output, err := node.Shunt(c.Deadline(), "flows", "--json", "--port", "client")
			c.Must(err)
			var listed struct{ Flows []diagnose.Talker }
			c.Must(json.Unmarshal([]byte(output), &listed))
			source := netip.MustParseAddrPort(f.client.LocalAddr().String())
			i := slices.IndexFunc(listed.Flows, func(t diagnose.Talker) bool { return t.Source == source && t.Connection != nil })
			if i < 0 {
				return fmt.Errorf("%s is not among %s", source, output)
			}
			var rules []string
			for _, permit := range listed.Flows[i].AllowedBy {
				rules = append(rules, permit.Rule)
			}
			if got := fmt.Sprint(listed.Flows[i].To, " ", rules); got != shown {
				c.Fatalf("the connection is shown as %s, want %s", got, shown)
			}

			to := netip.MustParseAddrPort(f.server.LocalAddr().String())
			trace := func(from string, source, to netip.AddrPort) []string {
				return strings.Fields(fmt.Sprintf("trace --from %s --source-port %d --to %s --port %d", from, source.Port(), to.Addr(), to.Port()))
			}
			err = prints(`follows a connection that is open in the fast path\nAllowed by +`+clientsRule, trace("client", source, to)...)
			if server == "near" {
				err = errors.Join(err, prints(`the connection opens in the fast path\n`, trace("client", netip.AddrPortFrom(source.Addr(), 1), to)...),
					prints(`has a connection to \S+ open in the fast path`, trace(server, to, source)...))
			}
			return err
		})
	}
	c.Await(func() error {
		return prints(`\nOpening +on; [1-9]\d* opened, 0 found the table full, 0 refused`, "status")
	})

	wiring, err := admin.Ask[admin.Wiring](c.Deadline(), node.Path(model.DefaultRunDir), admin.L2, admin.TopicWiring)
	c.Must(err)
	c.askAsTheSelfCheck(ovs.NewSwitchd(model.OVSSettings{RunDir: node.Path("/run/openvswitch")}), wiring)
}

// askAsTheSelfCheck shows that OVS can say no. The self-check itself is only ever seen to agree.
func (c cloud) askAsTheSelfCheck(switchd *ovs.Switchd, wiring admin.Wiring) {
	for _, port := range wiring.Ports {
		if port.ID != "near" {
			continue
		}
		for _, probe := range []struct {
			direction model.Direction
			protocol  model.Protocol
			from, to  string
			allowed   bool
		}{
			{model.Ingress, model.TCP, "10.0.0.1:1", "10.0.0.2:5000", true},
			{model.Ingress, model.TCP, "10.0.0.1:5000", "10.0.0.2:6000", false},
			{model.Ingress, model.UDP, "[fd00::1]:1", "[fd00::2]:5999", true},
			{model.Egress, model.UDP, "10.0.0.2:1", "10.0.0.1:7", true},
			{model.Egress, model.UDP, "10.0.0.2:5000", "10.0.0.1:8", false},
		} {
			first := policy.Packet{Protocol: probe.protocol, Source: netip.MustParseAddrPort(probe.from), Destination: netip.MustParseAddrPort(probe.to)}
			allowed, err := switchd.RulesAllow(c.Deadline(), wiring.Settings.OVS.IntegrationBridge, flows.ProbeRules(port.OFPort, probe.direction, first))
			if err != nil || allowed != probe.allowed {
				c.Errorf("%+v: OVS says %t (%v)", probe, allowed, err)
			}
		}
		return
	}
	c.Error("the port near is not wired")
}
