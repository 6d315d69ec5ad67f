//go:build e2e && stock

package neutron

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func init() {
	controller.Plugins = append(controller.Plugins, controller.Plugin{Name: "conntrack_helper"}, controller.Plugin{Name: "ndp_proxy"})
}

const (
	routerLogPath = lab.StateDir + "/routers.log"
	withRouterLog = "[network_log]\nlocal_output_log_base = " + routerLogPath + "\n"
)

// The stock agent would not start with snat_log, for want of a driver.
var (
	stockWithServices = stockL3.with("[agent]\nextensions = conntrack_helper,ndp_proxy\n")
	shuntWithServices = shuntL3.with("[agent]\nextensions = conntrack_helper,ndp_proxy,snat_log\n" + withRouterLog)
)

// publishingCloud has an external network of its own, because that needs an address scope. The VM upstream is on it, and
// takes all of that scope for a part of its link.
type publishingCloud struct {
	site
	central  *node
	pool     string
	public   *network
	upstream *vm
}

// createIn posts an object, and returns its id.
func (s site) createIn(path, kind string, object fields) string {
	s.Helper()
	var reply map[string]struct{ ID string }
	s.request(http.MethodPost, path, fields{kind: object}, &reply)
	return reply[kind].ID
}

func (c *publishingCloud) addScopedNetwork(s site, options fields, ipv4, ipv6 string) *network {
	s.Helper()
	options["port_security_enabled"] = false
	n := &network{id: s.createIn("networks", "network", options), prefix: netip.MustParsePrefix(ipv4)}
	n.subnets = []string{
		s.createIn("subnets", "subnet", fields{"network_id": n.id, "ip_version": 4, "cidr": ipv4, "enable_dhcp": false}),
		s.createIn("subnets", "subnet", fields{
			"network_id": n.id, "ip_version": 6, "cidr": ipv6 + "/64", "gateway_ip": ipv6 + "1", "enable_dhcp": false, "subnetpool_id": c.pool,
		}),
	}
	return n
}

func (s site) bootDualStack(n *node, network *network) *vm {
	s.Helper()
	v := s.plug(n, network, s.createPort(n, network, ports.CreateOpts{}))
	address := netip.PrefixFrom(v.ipv6, 64)
	s.Must(v.AddAddress(lab.GuestNIC, address))
	s.Must(v.AddRoute(netip.MustParsePrefix("::/0"), address.Masked().Addr().Next()))
	return v
}

// addPublishingRouter returns a router on the central node, with a VM on n.
func (c *publishingCloud) addPublishingRouter(s site, kind routerKind, n *node, number int) (*project, *vm) {
	s.Helper()
	inside := c.addScopedNetwork(s, fields{}, fmt.Sprintf("10.%d.0.0/24", number), fmt.Sprintf("2001:db8:%d::", number))
	pr := &project{routerKind: kind, first: inside, id: model.RouterID(s.createIn("routers", "router", fields{
		"distributed": kind.distributed, "ha": false, "external_gateway_info": fields{"network_id": c.public.id}, "enable_ndp_proxy": true,
	}))}
	for _, subnet := range inside.subnets {
		s.request(http.MethodPut, "routers/"+string(pr.id)+"/add_router_interface", fields{"subnet_id": subnet}, nil)
	}
	s.schedule(pr, c.central)
	return pr, s.bootDualStack(n, inside)
}

func (s site) publish(pr *project, port string) (withdraw func()) {
	s.Helper()
	id := s.createIn("ndp_proxies", "ndp_proxy", fields{"router_id": pr.id, "port_id": port})
	return func() { s.request(http.MethodDelete, "ndp_proxies/"+id, nil, nil) }
}

func (c *publishingCloud) enter(s site, to *vm) *labtest.Probe {
	s.Helper()
	return s.reach(c.upstream.Namespace, probeAddress(to.ipv6), to.id, c.upstream.ipv6)
}

// servicesIn returns what a namespace has of conntrack helpers and NDP proxies, sorted.
func (s site) servicesIn(n *node, namespace string) string {
	s.Helper()
	text, _ := s.Try(n.Namespace, "ip", "netns", "exec", namespace, "sh", "-c",
		"iptables-save; ip6tables-save | sed 's/^/6 /'; ip -6 neighbour show proxy; grep 1 /proc/sys/net/ipv6/conf/*/proxy_ndp")
	lines := regexp.MustCompile(`.*(-A .*(-cth|-NDP)|proxy).*`).FindAllString(text, -1)
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// withoutProxyEntries is for comparisons with the stock agent, which can lose one when its router is updated.
func withoutProxyEntries(services string) string {
	return regexp.MustCompile(`.* dev .* proxy.*\n`).ReplaceAllString(services, "")
}

func (s site) awaitServices(n *node, namespace string, parts ...string) (text string) {
	s.Helper()
	s.AwaitThat(namespace+" has its services", func() (err error) {
		text = s.servicesIn(n, namespace)
		for _, part := range parts {
			err = errors.Join(err, labtest.Contains(text, part))
		}
		return err
	})
	return text
}

// awaitRecord repeats traffic until the node's log of routers has a record that matches.
func (s site) awaitRecord(n *node, pattern string, traffic func()) {
	s.Helper()
	s.AwaitThat("the log has "+pattern, func() error {
		traffic()
		text, err := os.ReadFile(n.Path(routerLogPath))
		if err == nil && !regexp.MustCompile(pattern).Match(text) {
			err = fmt.Errorf("it is %.2000q", text)
		}
		return err
	})
}

func TestRouterServicesFollowTheServer(t *testing.T) {
	c := &publishingCloud{site: newSite(t)}
	c.central = c.addNodeWith(withDVR("dvr_snat"), shuntL2, stockWithServices)
	scope := c.createIn("address-scopes", "address_scope", fields{"name": "published", "ip_version": 6})
	c.pool = c.createIn("subnetpools", "subnetpool", fields{"name": "published", "address_scope_id": scope, "prefixes": []string{"2001:db8::/32"}})
	c.public = c.addScopedNetwork(c.site, fields{
		"router:external": true, "provider:network_type": "vlan", "provider:physical_network": "external",
	}, "198.51.100.0/24", "2001:db8:f::")
	c.upstream = c.bootDualStack(c.central, c.public)
	c.Command(c.upstream.Namespace, "ip", "route", "add", "2001:db8::/32", "dev", lab.GuestNIC)

	pr, v := c.addPublishingRouter(c.site, routerKind{}, c.central, 1)
	namespace, helpers := pr.id.Namespace(), "routers/"+string(pr.id)+"/conntrack_helpers"
	helper := c.createIn(helpers, "conntrack_helper", fields{"helper": "ftp", "protocol": "tcp", "port": 21})
	// The stock agent loses a push that comes while it builds the router.
	c.request(http.MethodPut, "routers/"+string(pr.id), fields{"router": fields{"name": "built"}}, nil)
	c.awaitServices(c.central, namespace, "--helper ftp", "-j neutron-l3-agent-NDP")
	withdraw := c.publish(pr, v.id)
	connection := c.enter(c.site, v)
	underStock := c.awaitServices(c.central, namespace, v.ipv6.String()+"/128", "proxy_ndp:1")

	c.swap(c.central, stockWithServices, shuntWithServices)
	c.Must(labtest.Equal(withoutProxyEntries(c.awaitServices(c.central, namespace, v.ipv6.String()+" dev qg-")), withoutProxyEntries(underStock)))
	c.Must(connection.Exchange())

	c.run("changes", func(s site) {
		s.request(http.MethodPut, helpers+"/"+helper, fields{"conntrack_helper": fields{"port": 2121}}, nil)
		s.awaitServices(c.central, namespace, "--dport 2121 -j CT")
		withdraw()
		s.awaitCut(c.upstream.Namespace, connection)
		s.publish(pr, v.id)
		c.enter(s, v)
	})
	c.run("SNAT log", func(s site) { c.testSNATLog(s, pr, v) })
	c.run("distributed", c.testDistributed)

	connection, underShunt := c.enter(c.site, v), c.servicesIn(c.central, namespace)
	c.swap(c.central, shuntWithServices, stockWithServices)
	// Only an agent that has taken the router over adds this helper.
	c.createIn(helpers, "conntrack_helper", fields{"helper": "tftp", "protocol": "udp", "port": 69})
	c.awaitServices(c.central, namespace, append(strings.Split(withoutProxyEntries(underShunt), "\n"), "--helper tftp")...)
	c.Must(connection.Exchange())
}

func (c *publishingCloud) testSNATLog(s site, pr *project, v *vm) {
	_, err := s.api.Post(s.Context(), s.api.ServiceURL("log/logs"), fields{"log": fields{"resource_type": "snat", "resource_id": pr.id}}, nil, nil) //nolint:bodyclose // A refusal has none.
	if !gophercloud.ResponseCodeIs(err, http.StatusBadRequest) {
		s.Errorf("the server has had no driver for the type snat so far, but answers %v", err)
	}
	// So the log is made as one of another type. The server pushes it when it is enabled.
	id := s.createIn("log/logs", "log", fields{"resource_type": "security_group", "enabled": false})
	labtest.Value(s.controller.SQL(s.Context(), fmt.Sprintf("update logs set resource_type = 'snat', resource_id = '%s' where id = '%s'", pr.id, id)))(s)
	defer s.request(http.MethodDelete, "log/logs/"+id, nil, nil)
	s.request(http.MethodPut, "log/logs/"+id, fields{"log": fields{"enabled": true}}, nil)
	s.awaitRecord(c.central, fmt.Sprintf(`action=ACCEPT, project_id=\S+, log_resource_ids=\['%s'\], router=%s, pkt=.*src='%s'`, id, pr.id, v.ip), func() {
		_, _ = s.dial(v.Namespace, probeAddress(c.upstream.ip)) // The record shows that it has passed.
	})
}

func (c *publishingCloud) testDistributed(s site) {
	compute := s.addNodeWith(withDVR("dvr"), shuntL2, shuntWithServices)
	pr, v := c.addPublishingRouter(s, routerKind{distributed: true}, compute, 2)
	unbound := s.createIn("ports", "port", fields{"network_id": pr.first.id, "fixed_ips": []fields{{"ip_address": "2001:db8:2::99"}}})
	withdraw := s.publish(pr, v.id)
	s.publish(pr, unbound)
	connection := c.enter(s, v)
	s.awaitServices(compute, model.NetworkID(c.public.id).FloatingNamespace(), v.ipv6.String()+" dev fg-")
	if central := s.awaitServices(c.central, pr.id.SNATNamespace(), "2001:db8:2::99 dev qg-"); strings.Contains(central, v.ipv6.String()+" ") {
		s.Errorf("two nodes answer for %s:\n%s", v.ipv6, central)
	}
	withdraw()
	s.awaitCut(c.upstream.Namespace, connection)
}
