// Package trace says what would become of a packet on this node, in Neutron's words.
//
// It has no model of the network. OVS says where the packet goes, the kernel how a router routes it, and the fast
// path's own code whether it is accelerated. The agent's state serves to address the packet and to name what it meets.
package trace

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/maps"
)

// Request describes the packet to trace.
type Request struct {
	// From is a local port, as admin.FindPort takes it, or the address of a sender elsewhere.
	From string
	To   netip.Addr
	// Protocol is a name or a number. In IPv6, "icmp" means ICMPv6.
	Protocol string
	Port     uint16

	// The rest is optional.
	Source     netip.Addr
	SourcePort uint16
	SourceMAC  model.MAC
	// Arriving says that From is the address of a sender elsewhere, even if a local port may use it.
	Arriving bool
	// Via is the address or the MAC of the sender's next hop.
	Via string
	// Network is the one that the sender is on, as admin.FindNetwork takes it.
	Network string
}

const (
	defaultSourcePort = 49152
	// maxHops is far more namespaces than a packet crosses on one node, unless it goes in circles.
	maxHops = 16
)

// extensionHeaders are the numbers that OVS and netfilter look behind in IPv6.
var extensionHeaders = []model.Protocol{43, 44, 51, 60}

// packet returns what the request says of it.
func (r Request) packet() (Packet, error) {
	protocol, err := model.ParseProtocol(r.Protocol, model.FamilyOf(r.To))
	p := Packet{Protocol: protocol.Name(), Source: r.Source, Destination: r.To, DestinationPort: r.Port}
	if protocol == model.ICMPv6 {
		p.Protocol = model.ICMP.Name()
	}
	if r.Port != 0 {
		p.SourcePort = cmp.Or(r.SourcePort, defaultSourcePort)
	}
	_, fromErr := netip.ParseAddr(r.From)
	switch {
	case err != nil:
		return p, fmt.Errorf("--proto: %w; give a name such as tcp or vrrp, or a number up to 255", err)
	case protocol == model.AnyProtocol:
		return p, fmt.Errorf("--proto: a packet has one protocol, not %q", r.Protocol)
	case r.To.Is6() && slices.Contains(extensionHeaders, protocol):
		return p, fmt.Errorf("--proto: in IPv6, %s is an extension header; give the protocol that follows it", p.Protocol)
	case !protocol.HasPorts() && (r.Port != 0 || r.SourcePort != 0):
		return p, fmt.Errorf("%s has no ports", p.Protocol)
	case protocol.HasPorts() && r.Port == 0:
		return p, fmt.Errorf("%s needs --port", p.Protocol)
	case r.To.IsUnspecified() || r.To.IsLoopback() || r.To.IsInterfaceLocalMulticast():
		return p, fmt.Errorf("cannot trace a packet to %s, which never leaves its sender", r.To)
	case r.Arriving && fromErr != nil:
		return p, fmt.Errorf("with --arriving, --from must be an address, not %q", r.From)
	}
	return p, nil
}

// tracer follows one packet. A method that ends the packet's way sets the verdict.
type tracer struct {
	*node
	Result
	// packet is as the last router has left it.
	packet Packet
	// network is the sender's, if the request names it.
	network model.NetworkID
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
	packet, err := request.packet()
	if err != nil {
		return nil, err
	}
	node, err := readNode(ctx, runDir)
	if err != nil {
		return nil, err
	}
	defer node.close()
	t := &tracer{node: node, packet: packet}
	if sync := node.status.Sync; !sync.InSync {
		t.warn("the L2 agent is not in sync: %s", cmp.Or(sync.Error, "it waits for "+strings.Join(sync.WaitingFor, "; ")))
	}
	if !slices.Contains([]model.Protocol{model.TCP, model.UDP, model.ICMP, model.ICMPv6}, packet.protocol()) {
		t.slow = missCauses["protocol"]
	}

	f, err := t.start(ctx, request)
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
	step.PortName, step.NetworkName, step.RouterName = t.names.Ports[step.Port], t.names.Networks[step.Network], t.routerNames[step.Router]
	step.GroupName, step.RemoteGroupName = t.names.Groups[step.Group], t.names.Groups[model.GroupID(step.RemoteGroup)]
	t.Steps = append(t.Steps, step)
}

func (t *tracer) warn(format string, args ...any) {
	t.Warnings = append(t.Warnings, fmt.Sprintf(format, args...))
}

func (t *tracer) end(verdict Verdict, step Step, format string, args ...any) {
	t.step(step, format, args...)
	t.Verdict = verdict
}

func (p Packet) family() model.Family { return model.FamilyOf(p.Destination) }

func (p Packet) protocol() model.Protocol {
	protocol, _ := model.ParseProtocol(p.Protocol, p.family()) // The request has been checked.
	return protocol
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
