package l3

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// neighbourTable has the addresses in one subnet of a distributed router's interface. It is fetched once, and then
// follows add_arp_entry and del_arp_entry.
type neighbourTable struct {
	// entries is nil until the table is loaded.
	entries map[netip.Addr]neighbourEntry
	// early holds what was heard before that. The server's list may be older.
	early []arpChange
}

// neighbourEntry has two MACs, which differ for some address pairs. The server's changes name only the port's.
type neighbourEntry struct{ mac, portMAC model.MAC }

type arpChange struct {
	address netip.Addr
	mac     model.MAC
	removed bool
}

// apply reports whether the entries have changed.
func (t *neighbourTable) apply(c arpChange) bool {
	if t.entries == nil {
		t.early = append(t.early, c)
		return false
	}
	// An address may have passed to another port by the time that its removal is heard of.
	samePort := t.entries[c.address].portMAC == c.mac
	switch {
	case c.removed && samePort:
		delete(t.entries, c.address)
	case !c.removed && !samePort:
		t.entries[c.address] = neighbourEntry{c.mac, c.mac}
	default:
		return false
	}
	return true
}

func (t *neighbourTable) load(entries map[netip.Addr]neighbourEntry) {
	if t.entries != nil {
		return
	}
	t.entries = entries
	for _, change := range t.early {
		t.apply(change)
	}
	t.early = nil
}

// wireSubnetPort is an element of the reply to get_ports_by_subnet.
type wireSubnetPort struct {
	Owner    string `json:"device_owner"`
	MAC      string `json:"mac_address"`
	FixedIPs []struct {
		IP string `json:"ip_address"`
	} `json:"fixed_ips"`
	Pairs []struct {
		IP  string `json:"ip_address"`
		MAC string `json:"mac_address"`
	} `json:"allowed_address_pairs"`
}

// unlistedOwners have addresses that are another router's, or that some other port answers for.
var unlistedOwners = []string{
	model.OwnerRouterInterface, model.OwnerHAInterface, model.OwnerDistributedInterface,
	"neutron:LOADBALANCER", "neutron:LOADBALANCERV2",
}

// decodeNeighbours leaves out what it cannot read, so that one port does not cut off the others. An address that is
// one port's own and another's address pair leads to its owner.
func decodeNeighbours(ports []wireSubnetPort, subnet netip.Prefix) (entries map[netip.Addr]neighbourEntry, skipped error) {
	entries = map[netip.Addr]neighbourEntry{}
	add := func(ip, mac, portMAC string) {
		prefix, errIP := rpc.ParsePrefix(ip)
		own, errOwn := model.ParseMAC(mac)
		port, errPort := model.ParseMAC(portMAC)
		if err := errors.Join(errIP, errOwn, errPort); err != nil {
			skipped = err
		} else if prefix.IsSingleIP() && subnet.Contains(prefix.Addr()) {
			entries[prefix.Addr()] = neighbourEntry{own, port}
		}
	}
	ports = slices.DeleteFunc(ports, func(p wireSubnetPort) bool { return slices.Contains(unlistedOwners, p.Owner) })
	// Several ports may have one address pair, and the server lists them in any order.
	slices.SortFunc(ports, func(a, b wireSubnetPort) int { return strings.Compare(a.MAC, b.MAC) })
	for _, port := range ports {
		for _, pair := range port.Pairs {
			add(pair.IP, pair.MAC, port.MAC)
		}
	}
	for _, port := range ports {
		for _, fixed := range port.FixedIPs {
			add(fixed.IP, port.MAC, port.MAC)
		}
	}
	return entries, skipped
}

// loadNeighbours fetches the tables that a distributed router does not have yet.
func (s *Source) loadNeighbours(ctx context.Context, w *wireRouter, fetch *routerFetch) error {
	if !w.Distributed {
		return nil
	}
	for _, port := range w.Interfaces {
		for _, subnet := range port.Subnets {
			prefix, err := rpc.ParsePrefix(subnet.CIDR)
			if err != nil {
				return err
			}
			table, loaded := s.distributed.table(fetch, tableKey{model.PortID(port.ID), subnet.ID, prefix})
			if loaded {
				continue
			}
			ports, err := rpc.CallForList[wireSubnetPort](ctx, s.Client, oslo.Request{
				Topic: pluginTopic, Method: "get_ports_by_subnet", Version: "1.2",
				Args: map[string]string{"host": s.node.Host, "subnet_id": subnet.ID},
			})
			if err != nil {
				return err
			}
			entries, skipped := decodeNeighbours(ports, prefix)
			if skipped != nil {
				s.Log.Warn("ignoring an address of a port", "router", w.ID, "subnet", prefix, "error", skipped)
			}
			s.distributed.load(table, entries)
		}
	}
	return nil
}

// arpMethod serves add_arp_entry or del_arp_entry. They go to every agent, whether it has the router or not.
func (s *Source) arpMethod(removed bool) oslo.Method {
	type args struct {
		Payload struct {
			Router model.RouterID `json:"router_id"`
			Entry  struct {
				IP     string `json:"ip_address"`
				MAC    string `json:"mac_address"`
				Subnet string `json:"subnet_id"`
			} `json:"arp_table"`
		}
	}
	return oslo.Handle(func(ctx context.Context, a args) error {
		router, entry := a.Payload.Router, a.Payload.Entry
		address, errAddress := rpc.ParseAddr(entry.IP)
		mac, errMAC := rpc.ParseMAC(entry.MAC)
		err := errors.Join(errAddress, errMAC)
		if err == nil && s.distributed.hear(router, entry.Subnet, arpChange{address, mac, removed}) {
			s.send(ctx, model.RouterNotice{Changed: []model.RouterID{router}})
		}
		return err
	})
}
