package maps

import (
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

// maxValidity is how long an answer holds at most. It is conntrack's shortest timeout, that of a reset connection, so
// the connection keeps its ports for that long even if it ends.
const maxValidity = 10 * time.Second

// DecodeQuestion returns the router and the connection that the programs ask about.
func DecodeQuestion(question bpf.ShuntQuestion) (Slot, model.Tuple) {
	tuple := model.Tuple{Protocol: model.Protocol(question.Protocol)}
	tuple.Source, tuple.Destination = decodeEnds(question.Ends)
	return Slot(question.Router.Slot), tuple
}

// CompileTranslation returns the answer to a question. asked is a monotonic time from before conntrack was read.
func CompileTranslation(t model.Translation, asked time.Duration) bpf.ShuntTranslation {
	validity := min(t.Timeout, maxValidity)
	return bpf.ShuntTranslation{
		ValidUntil: uint64(asked + validity), AskAgainAt: uint64(asked + validity/2),
		Ends: bpf.ShuntEnds{
			Source: t.NewSource.Addr().As4(), SourcePort: t.NewSource.Port(),
			Destination: t.NewDestination.Addr().As4(), DestinationPort: t.NewDestination.Port(),
		},
	}
}

func decodeEnds(ends bpf.ShuntEnds) (source, destination netip.AddrPort) {
	return netip.AddrPortFrom(netip.AddrFrom4(ends.Source), ends.SourcePort), netip.AddrPortFrom(netip.AddrFrom4(ends.Destination), ends.DestinationPort)
}
