//go:build e2e

package neutron

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab/labtest"
)

// testTrace has the server say who is on the network. test/trace compares the verdicts with real packets.
func (w onCall) testTrace() {
	reserved := labtest.Value(ports.Create(w.Context(), w.api, ports.CreateOpts{NetworkID: w.network.id, Name: "virtual"}).Extract())(w)
	unplugged := w.createPort(w.node, w.network, ports.CreateOpts{})
	nobodys := netip.MustParseAddr("10.1.0.2")
	for strings.Contains(fmt.Sprint(w.client.ip, w.server.ip, w.closed.ip, reserved.FixedIPs, unplugged.FixedIPs), nobodys.String()) {
		nobodys = nobodys.Next()
	}
	for to, want := range map[string][]string{
		w.floating.String(): {
			"port " + w.client.id + " (client) on", "network " + w.network.id + " (blue)", "security group " + w.group + ` ("wide open")`,
			fmt.Sprintf("enters router %s (%s)", w.router, unruly), fmt.Sprintf("delivered to port %s (%s)", w.server.id, unruly),
		},
		nobodys.String():                {"has the address " + nobodys.String()},
		reserved.FixedIPs[0].IPAddress:  {reserved.ID + " (virtual), which is bound to no node"},
		unplugged.FixedIPs[0].IPAddress: {unplugged.ID + ", which is bound to this node but not plugged"},
	} {
		out, err := w.shunt("trace", "--network", "blue", "--from", "client", "--to", to, "--proto", "gre")
		w.Must(labtest.Contains(out, want...))
		w.Must(labtest.Equal(err == nil, to == w.floating.String()))
	}
}
