//go:build e2e && stock

package neutron

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestRollbackOverIPv6AdoptsTheTunnelPorts(t *testing.T) {
	// A server takes tunnel addresses of only one IP version, so this test has its own.
	s := newBareSite(t)
	ctx, cancel := context.WithTimeout(s.Context(), 3*patience)
	defer cancel()
	s.Must(s.controller.StartAll(ctx))
	s.controller.KillServer()
	common := fmt.Sprintf(controller.CommonConfig, s.controller.Name, controller.TransportURL)
	s.Must(s.controller.WriteFile(controller.CommonConfigPath, common+"[ml2]\noverlay_ip_version = 6\n"))
	s.Must(s.controller.StartServer(ctx))
	s.api = s.controller.API

	var nodes []*node
	for i := range 2 {
		address := netip.MustParseAddr(fmt.Sprint("2001:db8::", i+1))
		n := &node{labtest.Value(s.AddNode(s.Context(), fmt.Sprint("node", i+1), address))(s), map[program]*lab.Process{}}
		s.Must(n.WriteFile(controller.CommonConfigPath, fmt.Sprintf(controller.CommonConfig, n.Name, controller.TransportURL)))
		s.Must(n.WriteFile(agentConfigPath, fmt.Sprintf(agentConfig, n.Datapath, n.LocalIP)))
		nodes = append(nodes, n)
	}
	// The first node has the port that an agent of Zed would have left, and the second has none.
	s.vsctl(nodes[0], "add-br", "br-tun", "--", "set", "Bridge", "br-tun", "datapath_type="+string(nodes[0].Datapath),
		"--", "add-port", "br-tun", "vxlan-pehtjzksi", "--", "set", "Interface", "vxlan-pehtjzksi", "type=vxlan",
		`options={local_ip="2001:db8::1",remote_ip="2001:db8::2",in_key=flow,out_key=flow}`)
	agent := shuntL2.unaccelerated()
	for _, n := range nodes {
		s.start(n, agent)
		s.awaitAlive(n, agent)
	}
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addOpenGroup()
	here, there := s.boot(nodes[0], network, group), s.boot(nodes[1], network, group)
	connection := s.talk(here, there)

	tunnelPorts := func(n *node) string {
		return s.vsctl(n, "--format=csv", "--no-headings", "--columns=_uuid,name,ofport", "find", "Interface", "type=vxlan")
	}
	for _, n := range nodes {
		before := tunnelPorts(n)
		s.swap(n, agent, stockL2)
		s.Must(labtest.Equal(tunnelPorts(n), before))
		s.Must(labtest.Equal(strings.Count(before, "vxlan-"), 1))
	}
	// A new network has only the stock agents' flows.
	later := s.addNetwork(false, "10.2.0.0/24")
	s.talk(s.boot(nodes[0], later, group), s.boot(nodes[1], later, group))
	s.Must(connection.Exchange())
}

// limitsAndPatches lists, in an order that does not depend on who made them, the rows and meters that a node has for
// QoS, and its patch ports. Columns may be "_uuid,", to tell a row from one that replaced it.
func (s site) limitsAndPatches(n *node, columns string) string {
	s.Helper()
	text := labtest.Value(n.Run(s.Context(), strings.Fields(fmt.Sprintf(`ovs-vsctl --format=csv --no-headings
		-- --columns=%[1]stype,external_ids,other_config list QoS -- --columns=%[1]sexternal_ids,other_config list Queue
		-- --columns=name,ingress_policing_rate,ingress_policing_burst find Interface ingress_policing_rate!=0
		-- --columns=%[1]sname,options,external_ids find Interface type=patch`, columns))...))(s)
	meters := labtest.Value(n.Run(s.Context(), "ovs-ofctl", "-O", "OpenFlow13", "dump-meters", lab.IntegrationBridge))(s)
	lines := append(strings.Split(text, "\n"), strings.Split(strings.Join(strings.Fields(meters), " "), " meter=")[1:]...)
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestBandwidthMetersPassBetweenStockAndShunt(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withQoS+"[ovs]\nqos_meter_bandwidth = true\n", stockL2)
	limited := s.boot(n, s.addNetwork(false, "10.1.0.0/24"), s.addOpenGroup())
	policy := s.post("qos/policies", "policy", fields{"name": "test"})
	addRule := func(kind string, rule fields) { s.post("qos/policies/"+policy+"/"+kind+"_rules", kind+"_rule", rule) }
	// expect waits until the port has meters, all of which flows use, and is policed at a rate.
	expect := func(meters int, policed string) string {
		s.Helper()
		var dump string
		s.AwaitThat("the limits are in force", func() error {
			dump = s.Command(n.Namespace, "ovs-ofctl", "-O", "OpenFlow13", "dump-meters", lab.IntegrationBridge)
			flows, used := s.flows(n, lab.IntegrationBridge), 0
			for _, meter := range strings.Split(dump, "meter=")[1:] {
				if strings.Contains(flows, "meter:"+strings.Fields(meter)[0]+",") {
					used++
				}
			}
			got := fmt.Sprint(strings.Count(dump, "meter="), used, " ", s.vsctl(n, "get", "Interface", limited.Device, "ingress_policing_rate"))
			return labtest.Equal(got, fmt.Sprint(meters, meters, " ", policed))
		})
		return s.limitsAndPatches(n, "")
	}
	addRule("bandwidth_limit", fields{"direction": "egress", "max_kbps": 30000, "max_burst_kbps": 9000})
	addRule("packet_rate_limit", fields{"direction": "egress", "max_kpps": 10})
	s.request(http.MethodPut, "ports/"+limited.id, fields{"port": fields{"qos_policy_id": policy}}, nil)

	if controller.Release() < 26 {
		t.Log("this stock agent lacks the option, so a takeover turns its policing into a meter")
		expect(1, "30000")
		s.swap(n, stockL2, shuntL2)
		expect(2, "0")
		return
	}
	before := expect(2, "0")
	s.swap(n, stockL2, shuntL2)
	s.Must(labtest.Equal(expect(2, "0"), before))

	addRule("bandwidth_limit", fields{"direction": "ingress", "max_kbps": 20000})
	addRule("packet_rate_limit", fields{"direction": "ingress", "max_kpps": 20})
	before = expect(4, "0")
	s.swap(n, shuntL2, stockL2)
	s.Must(labtest.Equal(expect(4, "0"), before))
	// The stock agent can delete only the meters that it has adopted.
	s.request(http.MethodPut, "ports/"+limited.id, fields{"port": fields{"qos_policy_id": nil}}, nil)
	expect(0, "0")
}
