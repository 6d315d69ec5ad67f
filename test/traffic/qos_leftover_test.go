//go:build e2e && guest

package traffic_test

import (
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
)

const leftoverTopology = `
nodes: [{name: node1, tunnel_address: 10.91.0.1}]
networks: [{name: tenant, type: vxlan, vni: 100}]
ports:
  - {name: vm, network: tenant, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1], port_security: false}
  - {name: sink, network: tenant, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.0.0.2], port_security: false}
`

// Before Linux 6.6 the hooks leave a qdisc where OVS puts its policer.
func TestRateLimitOnATapThatWasAccelerated(t *testing.T) {
	options := lab.Options{Accelerate: true, NIC: lab.Tap, Config: "[agent]\nextensions = qos"}
	c := cloud{labtest.NewCluster(t, leftoverTopology, options)}
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	c.wantFast(c.connect("tcp", c.endpoint("vm", c.FreshPort()), c.endpoint("sink", c.FreshPort())))
	agent := c.Member("node1").L2
	c.Must(agent.Stop(c.Deadline()))
	agent.Accelerate = false
	c.startAgents()

	c.wantUnlimited(bandwidthLoad("vm", "sink", 1000))
	c.setQoS(policies{"vm": "egress: {kbps: 1000}"})
	c.wantRates(bandwidthLoad("vm", "sink", 1000))
}
