// Package trace says what would become of a packet on this node, in Neutron's words.
//
// It has no model of the network. OVS says where the packet goes, the kernel how a router routes it, and the fast
// path's own code whether it is accelerated. The agent's state serves to address the packet and to name what it meets.
package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/maps"
)

// Request describes the packet to trace.
type Request struct {
	// From is a local port, as admin.FindPort takes it, or the address of a sender elsewhere.
	From string
	To   netip.Addr
	// Protocol is "tcp", "udp" or "icmp".
	Protocol string
	Port     uint16

	// The rest is optional.
	Source     netip.Addr
	SourcePort uint16
	// Via is the address or the MAC of the sender's next hop.
	Via string
	// Network is the one that the sender is on.
	Network model.NetworkID
}

const (
	defaultSourcePort = 49152
	// maxHops is far more namespaces than a packet crosses on one node, unless it goes in circles.
	maxHops = 16
)

var protocols = map[string]model.Protocol{"tcp": model.TCP, "udp": model.UDP, "icmp": model.ICMP}

func (r Request) check() error {
	switch protocol := protocols[r.Protocol]; {
	case protocol == model.AnyProtocol:
		return fmt.Errorf("the protocol must be tcp, udp or icmp, not %q", r.Protocol)
	case protocol == model.ICMP && (r.Port != 0 || r.SourcePort != 0):
		return errors.New("icmp has no ports")
	case protocol != model.ICMP && r.Port == 0:
		return fmt.Errorf("%s needs --port", r.Protocol)
	case !r.To.IsGlobalUnicast() && !r.To.IsLinkLocalUnicast():
		return fmt.Errorf("cannot trace a packet to %s: it is not the address of one host on a network", r.To)
	}
	return nil
}

// tracer follows one packet. A method that ends the packet's way sets the verdict.
type tracer struct {
	*node
	Result
	// packet is as the last router has left it.
	packet Packet
	// probe gathers what the fast path is asked, and slow is a reason not to ask.
	probe maps.Probe
	slow  string
	// ends are the local ports that send and receive the packet, and crossed the routers between them.
	ends    []model.PortID
	crossed []model.RouterID
	// hops counts the namespaces that it has entered.
	hops int
}

// Run traces a packet on the node whose agents have their sockets in runDir. It sends nothing and changes nothing.
func Run(ctx context.Context, runDir string, request Request) (*Result, error) {
	if err := request.check(); err != nil {
		return nil, err
	}
	node, err := readNode(ctx, runDir)
	if err != nil {
		return nil, err
	}
	defer node.close()
	t := &tracer{node: node}
	if sync := node.status.Sync; !sync.InSync {
		t.Warnings = append(t.Warnings, "the L2 agent is not in sync: "+cmp.Or(sync.Error, "a change is under way"))
	}
	t.packet = Packet{Protocol: request.Protocol, Source: request.Source, Destination: request.To, DestinationPort: request.Port}
	if request.Port != 0 {
		t.packet.SourcePort = cmp.Or(request.SourcePort, defaultSourcePort)
	}

	f, err := t.start(request)
	t.Packet = t.packet
	for err == nil && t.Verdict == "" {
		var entrance *leg
		if entrance, err = t.switchFrame(ctx, f); entrance != nil {
			f, err = t.route(ctx, entrance)
		}
	}
	if err != nil {
		return nil, err
	}
	switch t.Verdict {
	case Delivered, Forwarded:
		t.FastPath = t.askFastPath(ctx)
	case Dropped:
		t.warnOfAnswer()
	}
	return &t.Result, nil
}

func (t *tracer) step(step Step, format string, args ...any) {
	step.Detail = fmt.Sprintf(format, args...)
	t.Steps = append(t.Steps, step)
}

func (t *tracer) end(verdict Verdict, step Step, format string, args ...any) {
	t.step(step, format, args...)
	t.Verdict = verdict
}

func (p Packet) family() model.Family { return model.FamilyOf(p.Destination) }

func (p Packet) protocol() model.Protocol {
	if p.Protocol == "icmp" && p.Destination.Is6() {
		return model.ICMPv6
	}
	return protocols[p.Protocol]
}

func (p Packet) ends() (source, destination netip.AddrPort) {
	return netip.AddrPortFrom(p.Source, p.SourcePort), netip.AddrPortFrom(p.Destination, p.DestinationPort)
}

func (p Packet) String() string {
	if p.DestinationPort == 0 {
		return fmt.Sprintf("%s %s > %s", p.Protocol, p.Source, p.Destination)
	}
	source, destination := p.ends()
	return fmt.Sprintf("%s %s > %s", p.Protocol, source, destination)
}
