package maps

import (
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

// maxValidity is how long a translation holds at most. It is conntrack's shortest timeout, that of a reset connection, so
// the connection keeps its ports for that long even if it ends.
const maxValidity = 10 * time.Second

// DecodeNATLookup returns the router and the connection that the programs ask about.
func DecodeNATLookup(lookup bpf.ShuntNatLookup) (Slot, model.Tuple) {
	tuple := model.Tuple{Protocol: model.Protocol(lookup.Protocol)}
	tuple.Source, tuple.Destination = decodeEnds(lookup.Ends)
	return Slot(lookup.Router.Slot), tuple
}

// CompileTranslation returns the result of a look-up. asked is a monotonic time from before conntrack was read.
func CompileTranslation(t model.Translation, asked time.Duration) bpf.ShuntTranslation {
	validity := min(t.Timeout, maxValidity)
	return bpf.ShuntTranslation{
		ValidUntil: uint64(asked + validity), RenewAt: uint64(asked + validity/2),
		Ends: bpf.ShuntEnds{
			Source: t.NewSource.Addr().As4(), SourcePort: t.NewSource.Port(),
			Destination: t.NewDestination.Addr().As4(), DestinationPort: t.NewDestination.Port(),
		},
	}
}

func decodeEnds(ends bpf.ShuntEnds) (source, destination netip.AddrPort) {
	return netip.AddrPortFrom(netip.AddrFrom4(ends.Source), ends.SourcePort), netip.AddrPortFrom(netip.AddrFrom4(ends.Destination), ends.DestinationPort)
}
