package topology

import (
	"maps"
	"slices"

	"shunt/agent/model"
)

// centralNodes returns the nodes that the router names.
func (r *Router) centralNodes() []string {
	switch {
	case r.HA != nil:
		return r.HA.Nodes
	case r.Node != "":
		return []string{r.Node}
	default:
		return nil
	}
}

// routerNodes returns the nodes of each router, in the order of f.Routers.
//
// A distributed router is also wherever another is that it shares a network with: that one may route to it, and no
// frame for a distributed router leaves its node.
func (f *File) routerNodes() [][]string {
	withPorts, withRouters := map[string]map[string]bool{}, map[string]map[string]bool{}
	for _, network := range f.Networks {
		withPorts[network.Name], withRouters[network.Name] = map[string]bool{}, map[string]bool{}
	}
	for _, port := range f.Ports {
		withPorts[port.Network][port.Node] = true
	}
	nodesOf := func(r *Router, byNetwork map[string]map[string]bool) map[string]bool {
		nodes := map[string]bool{}
		for _, node := range r.centralNodes() {
			nodes[node] = true
		}
		if r.Distributed {
			for _, port := range r.Interfaces {
				maps.Copy(nodes, byNetwork[port.Network])
			}
		}
		return nodes
	}
	for _, r := range f.Routers {
		if r.Distributed {
			nodes := nodesOf(&r, withPorts)
			for _, port := range r.Interfaces {
				maps.Copy(withRouters[port.Network], nodes)
			}
		}
	}
	all := make([][]string, len(f.Routers))
	for i := range f.Routers {
		all[i] = slices.Sorted(maps.Keys(nodesOf(&f.Routers[i], withRouters)))
	}
	return all
}

// DesiredOn returns a router of a checked file as the L3 agent of one of its nodes gets it.
func (f *File) DesiredOn(r *Router, node string) *model.Router {
	router := f.Desired(r)
	router.VRRP = f.vrrp(r, node)
	if !r.Distributed {
		return router
	}
	router.HostsSNAT, router.AgentGateway = slices.Contains(r.centralNodes(), node), f.agentGateway(r, node)
	for i := range router.Interfaces {
		router.Interfaces[i].Neighbours = f.neighbours(&router.Interfaces[i])
	}
	router.Services.Published = f.placePublished(r, router.Services.Published, node)
	all := router.FloatingIPs
	router.FloatingIPs = nil
	for _, floating := range all {
		var served bool
		if floating.Placement, served = f.placeFloatingIP(r, floating.FixedIP, node); served {
			router.FloatingIPs = append(router.FloatingIPs, floating)
		}
	}
	return router
}

// routerPorts returns the ports of every router as the L2 agents see them, once for each node that they are on.
func (f *File) routerPorts(segments map[string]model.Segment) []boundPort {
	var ports []boundPort
	add := func(port *model.RouterPort, owner string, up bool, nodes ...string) {
		bound := &model.Port{
			ID: port.ID, Network: port.Network, Segment: segments[string(port.Network)], MAC: port.MAC,
			Owner: owner, AdminUp: port.AdminUp && up,
		}
		for _, address := range port.Addresses {
			bound.IPs = append(bound.IPs, address.Addr())
		}
		if bound.Distributed() {
			for _, subnet := range port.Subnets {
				bound.Subnets = append(bound.Subnets, model.PortSubnet{Prefix: subnet.Prefix, Gateway: true})
			}
		}
		for _, node := range nodes {
			ports = append(ports, boundPort{Port: bound, node: node})
		}
	}
	for i, nodes := range f.routerNodes() {
		r := &f.Routers[i]
		router := f.Desired(r)
		for _, port := range router.Interfaces {
			add(&port, r.interfaceOwner(), router.AdminUp, nodes...)
		}
		for _, port := range router.SNATPorts {
			add(&port, model.OwnerCentralSNAT, router.AdminUp, r.centralNodes()...)
		}
		if router.Gateway != nil {
			add(&router.Gateway.RouterPort, model.OwnerRouterGateway, router.AdminUp, r.centralNodes()...)
		}
		for _, node := range r.centralNodes() {
			if vrrp := f.vrrp(r, node); vrrp != nil {
				add(&vrrp.Port, model.OwnerVRRP, router.AdminUp, node)
			}
		}
	}
	for _, node := range f.Nodes {
		for _, gateway := range node.FloatingGateways {
			add(new(f.routerPort(node.floatingLeg(gateway))), model.OwnerFloatingGateway, true, node.Name)
		}
	}
	return ports
}

func (r *Router) interfaceOwner() string {
	switch {
	case r.Distributed:
		return model.OwnerDistributedInterface
	case r.HA != nil:
		return model.OwnerHAInterface
	default:
		return model.OwnerRouterInterface
	}
}

// placement checks the keys that say where the router is.
func (r *routerChecker) placement() {
	switch router := r.router; {
	case router.HA != nil:
		if router.Node != "" {
			r.add(r.at.key("node"), "does not apply to an HA router, whose nodes are in ha")
		}
		r.ha(router.HA, r.at.key("ha"))
	case router.Node != "" || !router.Distributed || router.Gateway != nil:
		r.centralNode(router.Node, r.at.key("node"))
	}
}

func (r *routerChecker) centralNode(name string, at path) {
	if node := refer(r.checker, r.nodes, "nodes", name, at); node != nil {
		r.claim("node of "+string(r.at), name, at)
		r.central = append(r.central, node)
	}
}
