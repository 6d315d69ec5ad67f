//go:build e2e

package neutron

import (
	"net"
	"net/http"
	"net/netip"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/external"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/portsbinding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/groups"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// fields is a JSON object for the API.
type fields = map[string]any

// request makes an API call that gophercloud has no function for. Body and reply may be nil.
func (s site) request(method, path string, body, reply any) {
	s.Helper()
	response, err := s.api.Request(s.Context(), method, s.api.ServiceURL(path), &gophercloud.RequestOpts{
		JSONBody: body, JSONResponse: reply, OkCodes: []int{http.StatusOK, http.StatusCreated, http.StatusNoContent},
	})
	s.Must(err)
	s.Must(response.Body.Close())
}

type network struct {
	id      string
	subnets []string
	// prefix is that of the first subnet, which is IPv4 and has its gateway at the first address.
	prefix netip.Prefix
	dhcp   bool
}

// addNetwork makes a VXLAN network. Prefixes after the first are IPv6 subnets with SLAAC.
func (s site) addNetwork(dhcp bool, prefixes ...string) *network {
	s.Helper()
	return s.createNetwork(networks.CreateOpts{}, dhcp, prefixes...)
}

// addProviderNetwork makes a network of the given segments, without DHCP.
func (s site) addProviderNetwork(segments ...provider.Segment) *network {
	s.Helper()
	return s.createNetwork(provider.CreateOptsExt{CreateOptsBuilder: networks.CreateOpts{}, Segments: segments}, false, "10.1.0.0/24")
}

// externalNetwork is the flat network that Lab.Outside is on. There can be only one, so tests share it.
func (s site) externalNetwork() *network {
	s.Helper()
	if s.external == nil {
		s.external = s.createNetwork(provider.CreateOptsExt{
			CreateOptsBuilder: external.CreateOptsExt{CreateOptsBuilder: networks.CreateOpts{}, External: new(true)},
			Segments:          []provider.Segment{{NetworkType: "flat", PhysicalNetwork: "external"}},
		}, false, lab.OutsideAddress.Masked().String())
	}
	return s.external
}

func (s site) createNetwork(options networks.CreateOptsBuilder, dhcp bool, prefixes ...string) *network {
	s.Helper()
	n := &network{prefix: netip.MustParsePrefix(prefixes[0]), dhcp: dhcp}
	n.id = labtest.Value(networks.Create(s.Context(), s.api, options).Extract())(s).ID
	for i, prefix := range prefixes {
		subnet := subnets.CreateOpts{NetworkID: n.id, CIDR: prefix, IPVersion: gophercloud.IPv4, EnableDHCP: &dhcp}
		if i > 0 {
			subnet.IPVersion, subnet.EnableDHCP = gophercloud.IPv6, new(true)
			subnet.IPv6AddressMode, subnet.IPv6RAMode = "slaac", "slaac"
		}
		n.subnets = append(n.subnets, labtest.Value(subnets.Create(s.Context(), s.api, subnet).Extract())(s).ID)
	}
	return n
}

// addGroup makes a security group that lets everything out and nothing in.
func (s site) addGroup() string {
	s.Helper()
	return labtest.Value(groups.Create(s.Context(), s.api, groups.CreateOpts{Name: "test"}).Extract())(s).ID
}

// addOpenGroup makes a security group that lets everything in and out.
func (s site) addOpenGroup() string {
	s.Helper()
	group := s.addGroup()
	s.allow(group, rules.CreateOpts{})
	s.allow(group, rules.CreateOpts{EtherType: rules.EtherType6})
	return group
}

// allow adds an ingress rule, by default for IPv4, and returns a function that deletes it.
func (s site) allow(group string, rule rules.CreateOpts) (revoke func()) {
	s.Helper()
	rule.SecGroupID, rule.Direction = group, rules.DirIngress
	if rule.EtherType == "" {
		rule.EtherType = rules.EtherType4
	}
	id := labtest.Value(rules.Create(s.Context(), s.api, rule).Extract())(s).ID
	return func() { s.Must(rules.Delete(s.Context(), s.api, id).ExtractErr()) }
}

type vm struct {
	*lab.VM
	id string
	// ip and ipv6 are what the server has allocated.
	ip, ipv6 netip.Addr
}

// boot creates a port, plugs a VM into it, and waits until the port is ACTIVE.
func (s site) boot(n *node, network *network, groups ...string) *vm {
	s.Helper()
	v := s.plug(n, network, s.createPort(n, network, ports.CreateOpts{SecurityGroups: &groups}))
	s.awaitPortStatus(v, "ACTIVE")
	return v
}

// createPort makes a VM's port and binds it to the node.
func (s site) createPort(n *node, network *network, options ports.CreateOpts) *ports.Port {
	s.Helper()
	options.NetworkID, options.DeviceOwner, options.DeviceID = network.id, "compute:nova", "vm"
	return labtest.Value(ports.Create(s.Context(), s.api, portsbinding.CreateOptsExt{HostID: n.Name, CreateOptsBuilder: options}).Extract())(s)
}

// plug starts a VM that answers probes on a port, in the way that the port's binding asks for. The VM has its IPv4
// address unless the network has DHCP.
func (s site) plug(n *node, network *network, port *ports.Port, changes ...func(*lab.VMSpec)) *vm {
	s.Helper()
	v := &vm{id: port.ID}
	for _, fixed := range port.FixedIPs {
		if ip := netip.MustParseAddr(fixed.IPAddress); ip.Is4() {
			v.ip = ip
		} else {
			v.ipv6 = ip
		}
	}
	spec := lab.VMSpec{Port: model.PortID(port.ID), MAC: labtest.Value(model.ParseMAC(port.MACAddress))(s)}
	var binding struct {
		Port struct {
			Details struct {
				Hybrid bool `json:"ovs_hybrid_plug"`
			} `json:"binding:vif_details"`
		}
	}
	s.request(http.MethodGet, "ports/"+port.ID, nil, &binding)
	spec.Hybrid = binding.Port.Details.Hybrid
	if !network.dhcp {
		spec.Addresses = []netip.Prefix{netip.PrefixFrom(v.ip, network.prefix.Bits())}
		spec.Gateways = []netip.Addr{network.prefix.Addr().Next()}
	}
	for _, change := range changes {
		change(&spec)
	}
	v.VM = labtest.Value(n.Plug(s.Context(), spec))(s)
	// No test sends to the metadata address, and with this route none can by mistake.
	s.Must(v.Netlink.RouteAdd(&netlink.Route{
		Type: unix.RTN_PROHIBIT, Dst: &net.IPNet{IP: model.MetadataIPv4.AsSlice(), Mask: net.CIDRMask(32, 32)},
	}))
	s.serve(v.Namespace, v.id)
	return v
}

func (s site) awaitPortStatus(v *vm, status string) {
	s.Helper()
	s.AwaitThat("port "+v.id+" is "+status, func() error {
		return labtest.Equal(labtest.Value(ports.Get(s.Context(), s.api, v.id).Extract())(s).Status, status)
	})
}

func (s site) updatePort(v *vm, change ports.UpdateOpts) {
	s.Helper()
	labtest.Value(ports.Update(s.Context(), s.api, v.id, change).Extract())(s)
}

// addRouter makes a router with a gateway, and an interface on every subnet of the networks.
func (s site) addRouter(networks ...*network) *routers.Router {
	s.Helper()
	return s.addRouterOfKind(routerKind{}, networks...)
}

// routerKind is legacy when zero.
type routerKind struct{ distributed, ha bool }

func (s site) addRouterOfKind(kind routerKind, networks ...*network) *routers.Router {
	s.Helper()
	var reply struct{ Router *routers.Router }
	s.request(http.MethodPost, "routers", fields{"router": fields{
		"distributed": kind.distributed, "ha": kind.ha, "external_gateway_info": fields{"network_id": s.externalNetwork().id},
	}}, &reply)
	router := reply.Router
	for _, network := range networks {
		for _, subnet := range network.subnets {
			labtest.Value(routers.AddInterface(s.Context(), s.api, router.ID, routers.AddInterfaceOpts{SubnetID: subnet}).Extract())(s)
		}
	}
	return router
}

type floatingIP struct {
	id string
	ip netip.Addr
}

// addFloatingIP makes a floating IP, which leads nowhere if port is empty.
func (s site) addFloatingIP(port string) floatingIP {
	s.Helper()
	f := labtest.Value(floatingips.Create(s.Context(), s.api, floatingips.CreateOpts{
		FloatingNetworkID: s.externalNetwork().id, PortID: port,
	}).Extract())(s)
	return floatingIP{f.ID, netip.MustParseAddr(f.FloatingIP)}
}

func (s site) associate(f floatingIP, port string) {
	s.Helper()
	labtest.Value(floatingips.Update(s.Context(), s.api, f.id, floatingips.UpdateOpts{PortID: &port}).Extract())(s)
}

func (s site) awaitFloatingIPStatus(f floatingIP, status string) {
	s.Helper()
	s.AwaitThat("floating IP "+f.ip.String()+" is "+status, func() error {
		return labtest.Equal(labtest.Value(floatingips.Get(s.Context(), s.api, f.id).Extract())(s).Status, status)
	})
}
