//go:build e2e && stock && soak

package neutron

import (
	"net/http"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestQoSAndTrunksPassBetweenStockAndShunt(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withQoS, stockL2)
	native, tagged, group := s.addNetwork(false, "10.1.0.0/24"), s.addNetwork(false, "10.2.0.0/24"), s.addOpenGroup()
	addPort := func(network *network) *ports.Port {
		return labtest.Value(ports.Create(s.Context(), s.api, ports.CreateOpts{NetworkID: network.id, SecurityGroups: &[]string{group}}).Extract())(s)
	}
	subports := func(port *ports.Port, vlan int) fields {
		return fields{"sub_ports": []fields{{"port_id": port.ID, "segmentation_type": "vlan", "segmentation_id": vlan}}}
	}
	awaitRules := func(meters int) {
		s.AwaitThat("the DSCP mark and the meters are in use", func() error {
			flows := s.flows(n, lab.IntegrationBridge)
			return labtest.Equal([2]int{strings.Count(flows, "26->ip_dscp"), strings.Count(flows, "meter:")}, [2]int{2, meters})
		})
	}

	t.Log("the stock agent builds a limited port and a trunk")
	policy := s.post("qos/policies", "policy", fields{"name": "test"})
	addRule := func(kind string, rule fields) { s.post("qos/policies/"+policy+"/"+kind+"_rules", kind+"_rule", rule) }
	addRule("bandwidth_limit", fields{"direction": "egress", "max_kbps": 30000})
	addRule("bandwidth_limit", fields{"direction": "ingress", "max_kbps": 20000})
	addRule("packet_rate_limit", fields{"direction": "egress", "max_kpps": 10})
	addRule("dscp_marking", fields{"dscp_mark": 26})
	limited := s.boot(n, tagged, group)
	s.request(http.MethodPut, "ports/"+limited.id, fields{"port": fields{"qos_policy_id": policy}}, nil)

	parentPort, firstPort, laterPort := addPort(native), addPort(tagged), addPort(tagged)
	trunk := s.post("trunks", "trunk", fields{"port_id": parentPort.ID})
	bridge := lab.TrunkBridge(model.TrunkID(trunk))
	s.request(http.MethodPut, "trunks/"+trunk+"/add_subports", subports(firstPort, 11), nil)
	s.request(http.MethodPut, "ports/"+parentPort.ID, fields{"port": fields{"binding:host_id": n.Name, "device_owner": "compute:nova"}}, nil)
	s.awaitPortStatus(s.plugIntoTrunk(n, bridge, native, parentPort, 0), "ACTIVE")
	first := s.plugIntoTrunk(n, bridge, tagged, firstPort, 11)
	s.awaitPortStatus(first, "ACTIVE")
	awaitRules(1)
	s.addSink(limited.Namespace)
	flow := s.openFlow(first.Namespace, limited.ip)

	t.Log("Shunt takes over, and replaces nothing")
	before := s.limitsAndPatches(n, "_uuid,")
	s.withoutLoss(func() { s.swap(n, stockL2, shuntL2) }, flow)
	s.Must(labtest.Equal(s.limitsAndPatches(n, "_uuid,"), before))
	awaitRules(1)

	t.Log("Shunt adds a meter and a subport")
	addRule("packet_rate_limit", fields{"direction": "ingress", "max_kpps": 20})
	s.request(http.MethodPut, "trunks/"+trunk+"/add_subports", subports(laterPort, 12), nil)
	later := s.plugIntoTrunk(n, bridge, tagged, laterPort, 12)
	s.awaitPortStatus(later, "ACTIVE")
	awaitRules(2)

	t.Log("the stock agent comes back, and doubles nothing")
	before = s.limitsAndPatches(n, "")
	s.swap(n, shuntL2, stockL2)
	awaitRules(2)
	s.AwaitThat("the rows and meters are as Shunt had them", func() error { return labtest.Equal(s.limitsAndPatches(n, ""), before) })
	connection := s.talk(later, limited)
	s.request(http.MethodPut, "trunks/"+trunk+"/remove_subports", subports(laterPort, 12), nil)
	s.awaitCut(later.Namespace, connection)
}
