// Package dhcp answers the DHCP requests of the node's VMs, from what the agent knows of their ports. It keeps no leases:
// a port's address is Neutron's to give, so any node that has the port gives the same answer.
package dhcp

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"strings"
	"time"

	"shunt/agent/datagram"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/punt"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// Extension is the dhcp extension.
type Extension struct{ Settings *model.NodeDHCPSettings }

// Spec allows a port several whole exchanges at once, as when it boots through PXE.
func (Extension) Spec() punt.Spec {
	return punt.Spec{Name: "dhcp", Punt: flows.PuntDHCP, Limit: vswitch.Meter{Rate: 10, Burst: 20}}
}

// Serves reports whether the port has anything to be told.
func (Extension) Serves(p *model.Port) bool { return len(p.DHCP) > 0 }

// Shared keeps requests from every other server, as the stock agent does.
func (e Extension) Shared(pass *plan.Pass) plan.Shared {
	requests := []flows.Flow{flows.DHCPRequests(model.IPv4)}
	if e.Settings.IPv6 {
		requests = append(requests, flows.DHCPRequests(model.IPv6))
	}
	return plan.Shared{Grants: []plan.Grant{{Bridge: pass.Integration, Unit: "DHCP requests", Flows: requests}}}
}

// Port is uniform, because the fast path leaves all DHCP to OVS.
func (Extension) Port(_ *plan.Pass, p plan.Port) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	if binding, found := p.Wired.Binding(model.IPv4); found {
		share.Flows = []flows.Flow{flows.DHCPRenewals(p.Wired, binding.Server())}
	}
	return share
}

// Answer answers only the port's own MAC. Any other belongs to a client inside the VM, which must not get the VM's address.
func (e Extension) Answer(_ context.Context, port *model.Port, frame []byte) ([][]byte, error) {
	request, err := datagram.Parse(frame)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", punt.ErrMalformed, err)
	}
	binding, found := port.Binding(model.FamilyOf(request.From.Addr()))
	if !found || request.From.MAC != port.MAC {
		return nil, nil
	}
	s, answer := server{e.Settings, binding}, server.answerIPv6
	if binding.Address.Is4() {
		answer = server.answerIPv4
	}
	payload, to, err := answer(s, request)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", punt.ErrMalformed, err)
	}
	if payload == nil {
		return nil, nil
	}
	return datagram.Datagram{
		From:    datagram.End{MAC: s.MAC, AddrPort: netip.AddrPortFrom(s.Server(), request.To.Port())},
		To:      datagram.End{MAC: port.MAC, AddrPort: netip.AddrPortFrom(to, request.From.Port())},
		Payload: payload,
	}.Frames(rand.Uint32()), nil
}

// server answers one port in one IP version.
type server struct {
	*model.NodeDHCPSettings
	model.DHCPBinding
}

// forever is the lifetime that both protocols take for one without an end.
const forever = math.MaxUint32 * time.Second

func seconds(n int) time.Duration {
	if n < 0 {
		return forever
	}
	return time.Duration(n) * time.Second
}

// hostname returns the name that the stock agent makes of the address.
func (s server) hostname() string {
	name := "host-" + strings.NewReplacer(".", "-", ":", "-").Replace(s.Address.String())
	if s.Domain == "" {
		return name
	}
	return name + "." + s.Domain
}
