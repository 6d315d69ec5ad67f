//go:build e2e

package traffic_test

import (
	"net/netip"

	"github.com/gopacket/gopacket/layers"

	"shunt/lab"
)

// strayThroughSNAT uses the VM without port security, so that only the router can mind the segment. A router that left
// it untranslated would answer with a reset, which takes its number from the segment's ACK and so ends the connection.
func (r *routerLab) strayThroughSNAT() {
	server := netip.AddrPortFrom(lab.OutsideAddress.Addr(), routerProbePort+1)
	c := &scriptedConn{
		ctx: r.Context(), places: [2]*lab.Namespace{r.At("green2"), r.Outside},
		from: netip.AddrPortFrom(netip.IPv4Unspecified(), 0), to: server, at: server,
	}
	r.Must(opens.then(talks).then(strays(serverSide, "ACK", layers.TCP{ACK: true}, 1<<30)).then(talks).run(c))
}
