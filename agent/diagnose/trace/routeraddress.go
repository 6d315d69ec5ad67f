package trace

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// endAtRouter is for a packet that a router takes for its own. Whoever sends more than a ping to an external address
// means a guest behind it, unless a daemon such as a VPN's listens there.
func (p *passage) endAtRouter() error {
	step, to, protocol := Step{Stage: StageDestination, Router: p.router.ID}, p.packet.Destination, p.packet.protocol()
	gateway, external := find(p.legs, func(l *leg) bool {
		return l.router == p.router && strings.HasPrefix(l.Name, model.GatewayPrefix) && l.owns(to)
	})
	floating := external && !slices.Contains(gateway.port.Addresses, to) && to.Is4()
	taken := p.redirected || !external || protocol == model.ICMP || protocol == model.ICMPv6
	if !taken {
		var err error
		if taken, err = p.router.Listens(protocol, p.packet.DestinationPort); err != nil {
			return err
		}
	}
	what := p.packet.Protocol
	if p.packet.DestinationPort != 0 {
		what = fmt.Sprintf("%s port %d", what, p.packet.DestinationPort)
	}
	switch {
	case taken:
		p.slow = "it ends at a router"
		p.end(Delivered, step, "delivered to %s itself", p.describeRouter(p.router))
	case floating:
		p.end(Dropped, step, "floating IP %s has no port forwarding for %s, so %s refuses it", to, what, p.describeRouter(p.router))
	default:
		p.end(Dropped, step, "%s is the gateway address of %s, which leads to no guest, and nothing listens there for %s", to, p.describeRouter(p.router), what)
	}
	return nil
}

// Listens reports whether the namespace has a socket that waits for a port of TCP or UDP, or for another protocol.
func (v *routerView) Listens(protocol model.Protocol, port uint16) (listens bool, err error) {
	// ESP needs no socket. A router has its policies if it has the socket of IKE.
	const esp, ikePort = 50, 500
	if protocol == esp {
		protocol, port = model.UDP, ikePort
	}
	table := protocol.Name()
	if protocol != model.TCP && protocol != model.UDP {
		table, port = "raw", uint16(protocol)
	}
	err = v.in(func(ns *netns.Namespace) error {
		return ns.Do(func() error {
			ipv6, _ := os.ReadFile("/proc/thread-self/net/" + table + "6") // A kernel without IPv6 lacks it.
			ipv4, err := os.ReadFile("/proc/thread-self/net/" + table)
			for line := range strings.Lines(string(ipv4) + string(ipv6)) {
				// The second and the third column have the two ends, each as ADDRESS:PORT in hexadecimal.
				ends := strings.Fields(line)
				listens = listens || len(ends) > 2 && strings.HasSuffix(ends[1], fmt.Sprintf(":%04X", port)) && strings.HasSuffix(ends[2], ":0000")
			}
			return err
		})
	})
	return listens, err
}
