//go:build e2e && stock && soak

package neutron

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestCheckOnAStockNode(t *testing.T) {
	s := newSite(t)
	n := s.addNode(true, stockL2, stockL3)
	network := s.addNetwork(false, "10.1.0.0/24")
	router := s.addRouter(network)
	v := s.boot(n, network, s.addOpenGroup())
	f := s.addFloatingIP(v.id)
	s.awaitFloatingIPStatus(f, "ACTIVE")
	s.AwaitThat("the router's ports are active", func() error {
		all := labtest.Value(ports.ExtractPorts(labtest.Value(ports.List(s.api, ports.ListOpts{DeviceID: router.ID}).AllPages(t.Context()))(t)))(t)
		return labtest.Equal(slices.ContainsFunc(all, func(p ports.Port) bool { return p.Status != "ACTIVE" }), false)
	})
	check := func(p program, args ...string) (string, error) {
		return n.Run(t.Context(), append([]string{
			labtest.Binary(t), "check", "--diff", "--accelerate", "--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath,
			"--config-file", lab.StateDir + "/" + p.binary + ".ini",
		}, args...)...)
	}
	expect := func(output string, wanted ...string) {
		t.Helper()
		for _, want := range wanted {
			if err := labtest.Contains(output, want); err != nil {
				t.Error(err)
			}
		}
	}

	// With the stock agents gone, whatever changes on the node or at the server is the check's doing.
	for _, p := range []program{stockL2, stockL3} {
		n.running[p].Kill()
	}
	footprint := func() []string {
		node := labtest.Value(n.Run(t.Context(), "sh", "-ec", `ovs-vsctl get Open_vSwitch . next_cfg; ovs-vsctl show; find /sys/fs/bpf
			for bridge in br-int br-tun br-ex; do ovs-ofctl dump-flows --no-stats --rsort $bridge | grep -v hard_timeout; done
			ip netns exec qrouter-`+router.ID+` iptables-save | grep ^-A`))(t)
		// OVS takes some seconds to record that the stopped agent's controller has gone.
		lines := slices.DeleteFunc(strings.Split(node, "\n"), func(line string) bool { return strings.Contains(line, "is_connected") })
		for _, agent := range s.listAgents(t.Context(), agents.ListOpts{Host: n.Name}) {
			lines = append(lines, fmt.Sprint(agent.Binary, agent.StartedAt, agent.Configurations["extensions"], len(agent.Configurations)))
		}
		for _, id := range []string{router.ID, "vm"} {
			for _, p := range labtest.Value(ports.ExtractPorts(labtest.Value(ports.List(s.api, ports.ListOpts{DeviceID: id}).AllPages(t.Context()))(t)))(t) {
				if p.ID == v.id || id == router.ID {
					lines = append(lines, fmt.Sprint(p.ID, p.Status, p.RevisionNumber))
				}
			}
		}
		slices.Sort(lines)
		return lines
	}
	before := footprint()
	// A message in the L3 agent's queue must still be there for it.
	channel, queue := s.amqpChannel(), "l3_agent."+n.Name
	waiting := func() int {
		return labtest.Value(channel.QueueDeclarePassive(queue, false, false, false, false, nil))(t).Messages
	}
	s.Must(channel.PublishWithContext(t.Context(), "", queue, false, false, amqp.Publishing{Body: []byte("{}")}))
	s.AwaitThat("the message waits", func() error { return labtest.Equal(waiting() > 0, true) })

	output := labtest.Value(check(stockL2))(t)
	t.Log(output)
	expect(output, "logged in to "+controller.BrokerAddress, "neutron-server answers", "3 of 3 plugged ports would be wired",
		"- flow table=71", "+ flow table=71", "nw_src="+v.ip.String(), "tunnel peers and remote MACs are left out")
	if strings.Contains(output, " port tap") {
		t.Error("the VM's port would be changed")
	}
	output = labtest.Value(check(stockL3))(t)
	t.Log(output)
	expect(output, "1 of 1 routers would be accelerated",
		"- rule iptables -t nat -A neutron-l3-agent-float-snat -s "+v.ip.String()+"/32 -j SNAT --to-source "+f.ip.String()+" --random-fully\n",
		"+ rule iptables -t nat -A neutron-l3-agent-float-snat -s "+v.ip.String()+"/32 -j SNAT --to-source "+f.ip.String()+"\n")
	if diff := cmp.Diff(before, footprint()); diff != "" || waiting() == 0 {
		t.Errorf("%d messages wait, and the check has changed:\n%s", waiting(), diff)
	}

	const wrong = lab.StateDir + "/wrong.conf"
	for text, cause := range map[string]string{
		"transport_url = rabbit://lab:guess@" + controller.BrokerAddress + "/": "fix: correct the user, password",
		"control_exchange = openstack":                                         "fix: set control_exchange",
	} {
		s.Must(n.WriteFile(wrong, "[DEFAULT]\n"+text+"\n"))
		output, err := check(stockL2, "--config-file", wrong)
		if expect(output, controller.BrokerAddress, cause); err == nil || strings.Contains(output+err.Error(), "guess") {
			t.Errorf("with %s: %v\n%s", text, err, output)
		}
	}
}
