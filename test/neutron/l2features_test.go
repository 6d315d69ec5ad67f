//go:build e2e

package neutron

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// vsctl runs ovs-vsctl on a node, and trims its output.
func (s site) vsctl(n *node, args ...string) string {
	s.Helper()
	return strings.TrimSpace(s.Command(n.Namespace, append([]string{"ovs-vsctl"}, args...)...))
}

func TestSwitchFollowsTheServersRelease(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith("[agent]\nextensions = local_ip\n[ovs]\nigmp_snooping_enable = true\ntrunk_enabled = false\n", shuntL2)
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addOpenGroup()
	client, server := s.boot(n, network, group), s.boot(n, network, group)

	s.run("the heartbeat", func(s site) {
		reported := s.listAgents(s.Context(), agents.ListOpts{Host: n.Name})[0].Configurations
		if hypervisors, _ := reported["resource_provider_hypervisors"].(fields); hypervisors["rp_tunnelled"] == nil {
			s.Errorf("no hypervisor for tunnel networks in %v", reported)
		}
	})
	s.run("IGMP's defaults", func(s site) {
		want := `"false" "true"`
		if controller.Release() < 24 {
			want = `"true" "false"`
		}
		got := s.vsctl(n, "get", "Port", "patch-tun", "other_config:mcast-snooping-flood",
			"--", "get", "Bridge", lab.IntegrationBridge, "other_config:mcast-snooping-disable-flood-unregistered")
		s.Must(labtest.Equal(strings.ReplaceAll(got, "\n", " "), want))
	})
	s.run("tx-steering", func(s site) {
		// A change of the address pairs shows in the flows, and so says when the port's pushes have been applied.
		updateAndExpect := func(change fields, pair, want string) {
			change["allowed_address_pairs"] = []fields{{"ip_address": pair}}
			s.request(http.MethodPut, "ports/"+client.id, fields{"port": change}, nil)
			s.AwaitThat("the interface has "+want, func() error {
				if err := labtest.Equal(strings.Contains(s.flows(n, lab.IntegrationBridge), pair), true); err != nil {
					return err
				}
				return labtest.Equal(s.vsctl(n, "get", "Interface", client.Device, "other_config"), want)
			})
		}
		if controller.Release() == controller.Zed {
			s.vsctl(n, "set", "Interface", client.Device, "other_config:tx-steering=hash")
			updateAndExpect(fields{}, "10.1.0.241", "{tx-steering=hash}")
			return
		}
		hint := func(steering string) fields {
			return fields{"hints": fields{"openvswitch": fields{"other_config": fields{"tx-steering": steering}}}}
		}
		updateAndExpect(hint("hash"), "10.1.0.241", "{tx-steering=hash}")
		updateAndExpect(fields{}, "10.1.0.242", "{tx-steering=hash}")
		updateAndExpect(hint("thread"), "10.1.0.243", "{tx-steering=thread}")
		updateAndExpect(fields{"hints": nil}, "10.1.0.244", "{}")
	})
	s.run("a local IP", func(s site) {
		address := netip.MustParseAddr("10.1.0.250")
		localIP := s.post("local_ips", "local_ip", fields{"network_id": network.id, "local_ip_address": address, "project_id": "test"})
		associations := "local_ips/" + localIP + "/port_associations"
		associate := func() *labtest.Probe {
			s.request(http.MethodPost, associations, fields{"port_association": fields{"fixed_port_id": server.id, "project_id": "test"}}, nil)
			return s.reach(client.Namespace, probeAddress(address), server.id, client.ip)
		}
		connection := associate()
		s.crash(n, shuntL2)
		s.Must(connection.Exchange())
		s.request(http.MethodDelete, associations+"/"+server.id, nil, nil)
		s.awaitCut(client.Namespace, connection)
		// The new association has the id of the deleted one.
		associate()
	})
}
