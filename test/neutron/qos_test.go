//go:build e2e

package neutron

import (
	"net/http"
	"strings"

	"shunt/lab/labtest"
)

// post creates a resource and returns its id.
func (s site) post(path, kind string, resource fields) string {
	s.Helper()
	var reply map[string]struct{ ID string }
	s.request(http.MethodPost, path, fields{kind: resource}, &reply)
	return reply[kind].ID
}

// shaping is what Open vSwitch does to a port.
type shaping struct {
	egressKbps, ingressBits string
	marksDSCP               bool
}

func (s site) awaitShaping(n *node, v *vm, want shaping) {
	s.Helper()
	vsctl := func(args ...string) string {
		return strings.Trim(labtest.Value(n.Run(s.Context(), append([]string{"ovs-vsctl", "--if-exists", "get"}, args...)...))(s), "\"[]\n")
	}
	s.AwaitThat("the port's QoS is applied", func() error {
		got := shaping{
			egressKbps: vsctl("Interface", v.Device, "ingress_policing_rate"),
			marksDSCP:  strings.Contains(s.flows(n, "br-int"), "26->ip_dscp"),
		}
		if qos := vsctl("Port", v.Device, "qos"); qos != "" {
			if queue := vsctl("QoS", qos, "queues:0"); queue != "" {
				got.ingressBits = vsctl("Queue", queue, "other_config:max-rate")
			}
		}
		return labtest.Equal(got, want)
	})
}

func (c trio) testQoS() {
	addPolicy := func() (id, path string) {
		id = c.post("qos/policies", "policy", fields{"name": "test"})
		return id, "qos/policies/" + id
	}
	addLimit := func(policy, direction string, kbps int) (path string) {
		path = policy + "/bandwidth_limit_rules"
		return path + "/" + c.post(path, "bandwidth_limit_rule", fields{"direction": direction, "max_kbps": kbps})
	}
	network := c.addNetwork(false, "10.1.0.0/24")
	v := c.boot(c.first, network, c.group)
	attach := func(kind, id string, policy any) {
		c.request(http.MethodPut, kind+"s/"+id, fields{kind: fields{"qos_policy_id": policy}}, nil)
	}

	c.Log("the network gets a policy")
	general, generalPath := addPolicy()
	addLimit(generalPath, "egress", 1000)
	attach("network", network.id, general)
	c.awaitShaping(c.first, v, shaping{egressKbps: "1000"})

	c.Log("the port's own policy replaces it")
	own, ownPath := addPolicy()
	limit := addLimit(ownPath, "ingress", 2000)
	attach("port", v.id, own)
	c.awaitShaping(c.first, v, shaping{egressKbps: "0", ingressBits: "2000000"})

	c.Log("rules are changed, added and removed")
	c.request(http.MethodPut, limit, fields{"bandwidth_limit_rule": fields{"max_kbps": 3000}}, nil)
	c.post(ownPath+"/dscp_marking_rules", "dscp_marking_rule", fields{"dscp_mark": 26})
	c.awaitShaping(c.first, v, shaping{egressKbps: "0", ingressBits: "3000000", marksDSCP: true})
	c.request(http.MethodDelete, limit, nil, nil)
	c.awaitShaping(c.first, v, shaping{egressKbps: "0", marksDSCP: true})

	c.Log("both policies are taken off")
	attach("port", v.id, nil)
	c.awaitShaping(c.first, v, shaping{egressKbps: "1000"})
	attach("network", network.id, nil)
	c.awaitShaping(c.first, v, shaping{egressKbps: "0"})
}
