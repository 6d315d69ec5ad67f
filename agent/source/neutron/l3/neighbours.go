package l3

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// The neighbours of a distributed router are the ports in its subnets. They are listed once, and then follow the pushes
// of ports. add_arp_entry and del_arp_entry tell too little: nothing of an address or a pair that a port loses, nor of
// a pair's own MAC, nor of the other ports that have the same pair.

// attachment is one subnet of an interface.
type attachment struct {
	port   model.PortID
	subnet string
	prefix netip.Prefix
}

// attachments returns those of a distributed router that has been decoded without an error.
func (w *wireRouter) attachments() (all []attachment) {
	for _, port := range w.Interfaces {
		for _, subnet := range port.Subnets {
			if prefix, err := rpc.ParsePrefix(subnet.CIDR); err == nil && w.Distributed {
				all = append(all, attachment{model.PortID(port.ID), subnet.ID, prefix})
			}
		}
	}
	return all
}

// listNeighbours fetches the subnets that have not been listed since the last full sync.
func (s *Source) listNeighbours(ctx context.Context, attachments []attachment) error {
	for _, a := range attachments {
		asOf, due, first := s.distributed.beginListing(a.subnet)
		if !due {
			continue
		}
		if first {
			// Only a pull shows whether the server pushes ports in a version that is listened for.
			if _, err := s.Pull(ctx, rpc.Port, "id", []string{string(a.port)}); err != nil {
				return err
			}
		}
		ports, err := rpc.CallForList[cache.SubnetPort](ctx, s.Client, oslo.Request{
			Topic: pluginTopic, Method: "get_ports_by_subnet", Version: "1.2",
			Args: map[string]string{"host": s.node.Host, "subnet_id": a.subnet},
		})
		if err != nil {
			return err
		}
		s.distributed.finishListing(a.subnet, ports, asOf)
	}
	return nil
}

func (d *distributedRouters) beginListing(subnet string) (asOf cache.Moment, due, first bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ports.Tick(), !d.listed[subnet], len(d.listed) == 0
}

func (d *distributedRouters) finishListing(subnet string, ports []cache.SubnetPort, asOf cache.Moment) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports.Listed(subnet, ports, asOf)
	if asOf > d.fullSync {
		d.listed[subnet] = true
	}
}

func (s *Source) portsPushed(ctx context.Context, p rpc.Push) error {
	changed, err := s.distributed.pushed(p)
	if s.node.Extensions.NDPProxy {
		// A published address follows its port to another node.
		err = errors.Join(err, s.policiesPushed(ctx, p))
	}
	if len(changed) > 0 {
		s.send(ctx, model.RouterNotice{Changed: changed})
	}
	return err
}

// pushed returns the routers whose neighbours have changed. Most pushes change only a port's status.
func (d *distributedRouters) pushed(p rpc.Push) (changed []model.RouterID, err error) {
	news, err := d.ports.Read(rpc.Port, p)
	d.mu.Lock()
	defer d.mu.Unlock()
	before := map[string]cache.Neighbour{}
	for _, o := range p.Objects {
		before[o.ID] = d.ports.Get(o.ID)
	}
	d.ports.Pushed(news)
	clear(d.ports.Touched)
	var subnets []string
	for id, old := range before {
		if now := d.ports.Get(id); !reflect.DeepEqual(old, now) {
			subnets = slices.Concat(subnets, old.Subnets, now.Subnets)
		}
	}
	for id, r := range d.routers {
		if slices.ContainsFunc(r.attachments, func(a attachment) bool { return slices.Contains(subnets, a.subnet) }) {
			changed = append(changed, id)
		}
	}
	return changed, err
}

func (d *distributedRouters) withNeighbours(router *model.Router, attachments []attachment) *model.Router {
	complete := *router
	complete.Interfaces = slices.Clone(router.Interfaces)
	for i := range complete.Interfaces {
		port, macs := &complete.Interfaces[i], map[netip.Addr]model.MAC{}
		for _, a := range attachments {
			if a.port == port.ID {
				addNeighbours(macs, a.prefix, slices.Collect(d.ports.In(a.subnet)))
			}
		}
		for _, address := range slices.SortedFunc(maps.Keys(macs), netip.Addr.Compare) {
			port.Neighbours = append(port.Neighbours, model.Neighbour{Address: address, MAC: macs[address]})
		}
	}
	return &complete
}

// addNeighbours leads an address to its owner. Among ports that have it as an address pair, one that is enabled comes
// before one that is not, and then the highest MAC decides.
func addNeighbours(macs map[netip.Addr]model.MAC, subnet netip.Prefix, ports []*cache.Neighbour) {
	slices.SortFunc(ports, func(a, b *cache.Neighbour) int { return a.MAC.Compare(b.MAC) })
	for _, enabled := range []bool{false, true} {
		for _, port := range ports {
			for _, pair := range port.Pairs {
				if port.AdminUp == enabled && pair.Prefix.IsSingleIP() && subnet.Contains(pair.Prefix.Addr()) {
					macs[pair.Prefix.Addr()] = pair.MAC
				}
			}
		}
	}
	for _, port := range ports {
		for _, ip := range port.IPs {
			if subnet.Contains(ip) {
				macs[ip] = port.MAC
			}
		}
	}
}
