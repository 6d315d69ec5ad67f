package trace

import (
	"fmt"
	"net/netip"
	"strings"
)

// noteNext says how to go on with a frame that has left the node. Every word of the command is an address, a number, a
// protocol's name or a network's id, so none needs quoting.
func (t *tracer) noteNext(f frame, peers []netip.Addr) {
	p := t.packet
	words := []string{"shunt trace --arriving"}
	add := func(flag string, value any) { words = append(words, fmt.Sprintf("--%s %v", flag, value)) }
	add("network", f.network.ID)
	add("from", p.Source)
	add("to", p.Destination)
	add("proto", p.Protocol)
	if p.DestinationPort != 0 {
		add("source-port", p.SourcePort)
		add("port", p.DestinationPort)
	}
	// A distributed router's MAC is replaced on the way.
	if f.sender != nil && !f.sender.Distributed() {
		add("source-mac", f.sourceMAC)
	}
	if f.to.known() {
		add("via", f.to.mac)
	} else if f.nextHop.IsValid() {
		add("via", f.nextHop)
	}
	t.Next = &Next{Host: f.to.host, Peers: peers, Command: strings.Join(words, " ")}
}
