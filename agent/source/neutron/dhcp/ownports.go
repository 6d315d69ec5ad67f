package dhcp

import (
	"cmp"
	"context"
	"crypto/sha1"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/model"
)

// deviceID is what marks a port as that of this node's server, for the stock agent and for neutron-server too. It has
// the version 5 UUID of the host's first label.
func (s *Source) deviceID(network model.NetworkID) string {
	const dnsNamespace = "\x6b\xa7\xb8\x10\x9d\xad\x11\xd1\x80\xb4\x00\xc0\x4f\xd4\x30\xc8"
	label, _, _ := strings.Cut(s.node.Host, ".")
	sum := sha1.Sum([]byte(dnsNamespace + label))
	sum[6], sum[8] = sum[6]&0x0f|0x50, sum[8]&0x3f|0x80
	return fmt.Sprintf("dhcp%x-%x-%x-%x-%x-%s", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16], network)
}

// mayServe reports whether a port may be a server's. On a shared network any tenant can give a port a device_id.
func (n *network) mayServe(p *port) bool {
	return p != nil && p.value != nil && (p.value.Owner == model.OwnerDHCP || n.info != nil && p.project == n.info.project)
}

func (s *Source) owns(id model.NetworkID, n *network, p *port) bool {
	return n.mayServe(p) && strings.HasPrefix(p.value.Device, s.deviceID(id))
}

// server is one that a network should have here.
type server struct {
	model.DHCPServer
	device string
	// port is nil while it has none.
	port *model.DHCPPort
	// clash says why it cannot have one.
	clash error
}

// servers needs the lock.
func (s *Source) servers(id model.NetworkID, n *network) (servers []*server) {
	if !n.served() {
		return nil
	}
	plain, ports := s.deviceID(id), map[string]*model.DHCPPort{}
	for _, p := range n.ports {
		if n.mayServe(p) && strings.HasPrefix(p.value.Device, plain) && (ports[p.value.Device] == nil || p.value.ID < ports[p.value.Device].ID) {
			ports[p.value.Device] = p.value
		}
	}
	for _, subnet := range n.info.local {
		if i := slices.IndexFunc(servers, func(s *server) bool { return s.Subnets[0].Segment == subnet.Segment }); i >= 0 {
			servers[i].Subnets = append(servers[i].Subnets, subnet)
			continue
		}
		next := &server{device: plain}
		next.Subnets = []model.DHCPSubnet{subnet}
		if number, routed := n.info.segments[subnet.Segment]; routed {
			if next.Segment = segmentName(number); number != 0 {
				next.device += "-" + next.Segment
			}
		}
		// Zed's agent marks no port by its segment, and a network may have become routed since its port was made.
		if old := ports[plain]; ports[next.device] == nil && old != nil && len(old.Addresses) > 0 && n.segmentOf(old.Addresses[0].Subnet) == subnet.Segment {
			next.device = plain
		}
		if slices.ContainsFunc(servers, func(s *server) bool { return s.device == next.device }) {
			next.clash = fmt.Errorf("subnet %s is not served: its segment has the same segmentation ID as another on this node", subnet.Prefix)
		} else {
			next.port = ports[next.device]
		}
		servers = append(servers, next)
	}
	return servers
}

// segmentOf returns that of a local subnet with DHCP.
func (n *network) segmentOf(subnet string) string {
	if i := slices.IndexFunc(n.info.local, func(s model.DHCPSubnet) bool { return s.ID == subnet }); i >= 0 {
		return n.info.local[i].Segment
	}
	return ""
}

// fixedIPs returns what a port needs to serve: the addresses that it has in the server's subnets, and one in each of the
// others. differs says that it does not have just that.
func (s *server) fixedIPs(n *network, p *model.DHCPPort) (ips []wireFixedIP, differs bool) {
	for _, subnet := range s.Subnets {
		before := len(ips)
		for _, a := range p.Addresses {
			if a.Subnet == subnet.ID {
				ips = append(ips, wireFixedIP{a.Subnet, a.Address.String()})
			}
		}
		if len(ips) == before {
			ips, differs = append(ips, wireFixedIP{Subnet: subnet.ID}), true
		}
	}
	return ips, differs || slices.ContainsFunc(p.Addresses, func(a model.DHCPAddress) bool { return !n.info.enabled[a.Subnet] })
}

// A portCall changes one of the agent's own ports on the server.
type portCall func(context.Context) error

// portCalls needs the lock. It returns what is to be done for the servers to have their ports, and the agent no other.
func (s *Source) portCalls(id model.NetworkID, n *network) (calls []portCall) {
	if n.info == nil || n.info.invalid != nil {
		return nil
	}
	servers := s.servers(id, n)
	var reserved []*model.DHCPPort
	for _, p := range n.ports {
		switch port := p.value; {
		case !n.mayServe(p):
		case port.Device == model.ReservedDHCPPort:
			reserved = append(reserved, port)
		case s.owns(id, n, p) && !slices.ContainsFunc(servers, func(s *server) bool { return s.device == port.Device }):
			calls = append(calls, func(ctx context.Context) error { return s.release(ctx, id, n, port) })
		}
	}
	for _, server := range servers {
		if call := s.provide(id, n, server, reserved); call != nil {
			calls = append(calls, call)
		}
	}
	return calls
}

// provide returns nil if the server's port is as it should be.
func (s *Source) provide(id model.NetworkID, n *network, server *server, reserved []*model.DHCPPort) portCall {
	ips, differs := server.fixedIPs(n, cmp.Or(server.port, new(model.DHCPPort)))
	project := n.info.project
	update := func(ctx context.Context, port model.PortID, ips []wireFixedIP) error {
		return s.writePort(ctx, n, "update_dhcp_port", port, map[string]any{"network_id": id, "device_id": server.device, "fixed_ips": ips})
	}
	create := func(ctx context.Context) error {
		return s.writePort(ctx, n, "create_dhcp_port", "", map[string]any{
			"name": "", "admin_state_up": true, "network_id": id, "project_id": project, "device_id": server.device, "fixed_ips": ips,
		})
	}
	switch {
	case !differs || server.clash != nil:
		return nil
	case server.port != nil && server.device == s.deviceID(id):
		return func(ctx context.Context) error { return update(ctx, server.port.ID, ips) }
	case server.port != nil:
		// The server updates no port that is marked by a segment. The new one gets the addresses of the old.
		return func(ctx context.Context) error {
			if err := s.release(ctx, id, n, server.port); err != nil {
				return err
			}
			return create(ctx)
		}
	}
	// A reserved port has the addresses at which guests will renew their leases.
	for _, port := range reserved {
		if kept, _ := server.fixedIPs(n, port); server.Segment == "" || slices.ContainsFunc(kept, func(ip wireFixedIP) bool { return ip.Address != "" }) {
			return func(ctx context.Context) error { return update(ctx, port.ID, kept) }
		}
	}
	return create
}

var errDeclined = errors.New("neutron-server has declined; the network, a subnet or the port may just have changed")

func (s *Source) writePort(ctx context.Context, n *network, method string, id model.PortID, fields map[string]any) error {
	args := map[string]any{"port": map[string]any{"port": fields}}
	if id != "" {
		args["port_id"] = id
	}
	var text json.RawMessage
	if err := s.Call(ctx, s.request(method, "1.1", args), &text); err != nil {
		return err
	}
	if isNull(text) {
		return fmt.Errorf("%s: %w", method, errDeclined)
	}
	w, value, err := decodePort(text)
	if err != nil {
		return fmt.Errorf("read the answer to %s: %w", method, err)
	}
	s.locked(func() { s.put(n, w, value, s.now()) })
	return nil
}

func (s *Source) release(ctx context.Context, id model.NetworkID, n *network, port *model.DHCPPort) error {
	err := s.Call(ctx, s.request("release_dhcp_port", "1.0", map[string]any{"network_id": id, "device_id": port.Device}), nil)
	if err == nil {
		s.locked(func() { n.remove(port.ID, s.now()) })
	}
	return err
}

// settlePorts makes the calls that are due. A network that is to be served goes on with the ports that it has if one
// fails, and is named again by dueAgain. For any other it returns the error, so that the agent asks again.
func (s *Source) settlePorts(ctx context.Context, id model.NetworkID, n *network) error {
	var calls []portCall
	var held bool
	s.locked(func() {
		calls, held = s.portCalls(id, n), n.served() && !n.heldUntil.IsZero()
		if len(calls) == 0 {
			n.failures, n.failure = 0, nil
		}
	})
	if len(calls) == 0 || held {
		return nil
	}
	var err error
	for _, call := range calls {
		err = errors.Join(err, call(ctx))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && len(s.portCalls(id, n)) == 0 {
		n.failures, n.failure = 0, nil
		return nil
	}
	if !n.served() {
		n.doubted = s.now()
		return err
	}
	n.heldUntil = time.Now().Add(backoff.Delay(n.failures, time.Second, time.Minute))
	n.failures++
	if err != nil {
		n.failure = fmt.Errorf("get a port for the DHCP server: %w", err)
		s.Log.Warn("a DHCP server lacks its port or an address; trying again", "network", id, "error", err)
	}
	return nil
}

// endHold has the network fetched before the next call: one that has failed may still have done its work.
func (s *Source) endHold(n *network) { n.heldUntil, n.doubted = time.Time{}, s.now() }

// dueAgain ends the holds that are over, and returns their networks.
func (s *Source) dueAgain(now time.Time) (ids []model.NetworkID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, n := range s.networks {
		if n.scheduled && !n.heldUntil.IsZero() && n.heldUntil.Before(now) {
			s.endHold(n)
			ids = append(ids, id)
		}
	}
	return ids
}
