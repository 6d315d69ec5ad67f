//go:build e2e

package traffic_test

import "shunt/agent/source/topology"

func (c cloud) acrossTheTunnel() {
	c.wantFast(c.open("tcp", "far"), c.open("udp", "far"), c.open6("tcp", "far"), c.open6("udp", "far"))
}

func (c cloud) acrossTheVLAN() {
	for _, network := range []string{"tcp", "udp"} {
		c.wantFast(c.connect(network, c.endpoint("red-client", c.FreshPort()), c.endpoint("red-far", c.FreshPort())))
	}
}

func (c cloud) ipv6Revoked() {
	f := c.open6("udp", "far")
	c.wantFast(f)
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	_, err := f.send(f.client)
	c.Must(err)
	c.barrier(c.VM("client"), c.VM("far"))
	if got := c.pending(f.server); got != nil {
		c.Errorf("%s got %q", f.name, got)
	}
}
