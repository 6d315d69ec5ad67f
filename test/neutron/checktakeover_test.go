//go:build e2e && stock && soak

package neutron

import (
	"net/http"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestCheckNamesWhatATakeoverWouldChange(t *testing.T) {
	s := newSite(t)
	unset := s.addNodeWith("[securitygroup]\nfirewall_driver =\n", stockL2)
	openvswitch, hybrid := s.addNode(false, stockL2, stockL3), s.addNodeWith(withHybrid, stockL2)
	network := s.addNetwork(false, "10.1.0.0/24")
	post := func(path, resource string, attributes fields) string {
		var reply map[string]struct{ ID string }
		s.request(http.MethodPost, path, fields{resource: attributes}, &reply)
		return reply[resource].ID
	}
	groupWith := func(rule fields) string {
		group := s.addGroup()
		rule["security_group_id"], rule["direction"] = group, "ingress"
		post("security-group-rules", "security_group_rule", rule)
		return group
	}
	check := func(n *node, p program) (string, error) {
		return n.Run(t.Context(), labtest.Binary(t), "check", "--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath,
			"--config-file", lab.StateDir+"/"+p.binary+".ini")
	}

	open, routing := s.addOpenGroup(), s.addGroup()
	s.createPort(hybrid, network, ports.CreateOpts{
		SecurityGroups: &[]string{routing}, AllowedAddressPairs: []ports.AddressPair{{IPAddress: "0.0.0.0/0"}},
	})
	addresses := post("address-groups", "address_group", fields{"addresses": []string{"192.0.2.0/24"}})
	cases := []struct {
		node          *node
		group, change string
	}{
		{unset, open, "its security groups are not enforced, and would be: an unset firewall_driver"},
		{openvswitch, open, ""},
		{openvswitch, post("security-groups", "security_group", fields{"name": "stateless", "stateful": false}), "its stateless security groups"},
		{openvswitch, groupWith(fields{"protocol": "dccp", "port_range_min": 80, "port_range_max": 80}), "a rule of security group"},
		{openvswitch, groupWith(fields{"remote_address_group_id": addresses}), ""},
		{hybrid, open, ""},
		{hybrid, groupWith(fields{"remote_address_group_id": addresses}), "Zed's agent opens rule"},
		{hybrid, groupWith(fields{"remote_group_id": routing}), "the stock agent may open rule"},
	}
	for _, c := range cases {
		v := s.boot(c.node, network, c.group)
		output, err := check(c.node, stockL2)
		if c.change == "" && strings.Contains(output, v.id) || c.change != "" && (err == nil || !strings.Contains(output, v.id+": "+c.change)) {
			t.Errorf("%s: want the change %q, got %v:\n%s", v.id, c.change, err, output)
		}
	}

	router := s.addRouter(network)
	subnet := post("subnets", "subnet", fields{
		"network_id": s.addNetwork(false, "10.2.0.0/24").id, "ip_version": 6, "subnetpool_id": "prefix_delegation",
		"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac",
	})
	s.AwaitThat("the stock agent has built the router", func() error {
		output, _ := check(openvswitch, stockL3)
		return labtest.Contains(output, "1 of 1 routers would be built")
	})
	// The stock agent would start a DHCPv6 client, which is not installed.
	openvswitch.running[stockL3].Kill()
	labtest.Value(routers.AddInterface(t.Context(), s.api, router.ID, routers.AddInterfaceOpts{SubnetID: subnet}).Extract())(t)
	s.Must(labtest.Contains(labtest.Value(check(openvswitch, stockL3))(t), router.ID+": subnet "+subnet+" uses IPv6 prefix delegation"))
}
