//go:build e2e

package neutron

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const meteringOptions = "[DEFAULT]\ndriver = iptables\nmeasure_interval = 1\nreport_interval = 2\n" +
	"[oslo_messaging_notifications]\ndriver = messagingv2\ndriver = log\ntopics = usage\n"

var (
	stockMetering = program{binary: "neutron-metering-agent", options: meteringOptions}
	shuntMetering = program{binary: stockMetering.binary, shunt: admin.Metering, options: meteringOptions + quickHeartbeats}
)

// notification is one as a receiver gets it.
type notification struct {
	ID        string `json:"message_id"`
	Publisher string `json:"publisher_id"`
	Event     string `json:"event_type"`
	Priority  string
	Payload   fields
}

// metered is a router on one node, with a flow through a floating IP.
type metered struct {
	site
	node   *node
	router model.RouterID
	vm     *vm
	flow   flow
	label  string

	channel       *amqp.Channel
	notifications []notification
	// sent is what the label should have counted.
	sent model.Traffic
}

func newMetered(s site, programs ...program) *metered {
	s.Helper()
	m := &metered{site: s, node: s.addNodeWith("[ovs]\novsdb_timeout = 60\n", programs...), channel: s.amqpChannel()}
	network := m.addNetwork(false, "10.1.0.0/24")
	m.router = model.RouterID(m.addRouter(network).ID)
	m.vm = m.boot(m.node, network, m.addOpenGroup())
	m.addSink(m.vm.Namespace)
	m.flow = m.openFlow(m.Outside, m.addFloatingIP(m.vm.id).ip)
	labtest.Value(m.channel.QueueDeclare("usage.info", false, false, false, false, nil))(m)
	return m
}

func (m *metered) rules() string {
	return m.Command(m.node.Namespace, "ip", "netns", "exec", m.router.Namespace(), "iptables-save", "-t", "filter")
}

// addLabel counts both directions of the flow. Its last rule has the older way to name an address.
func (m *metered) addLabel() {
	m.Helper()
	var reply struct {
		Label struct{ ID string } `json:"metering_label"`
	}
	m.request(http.MethodPost, "metering/metering-labels", fields{"metering_label": fields{"name": "internet", "shared": true}}, &reply)
	m.label, m.sent = reply.Label.ID, model.Traffic{}
	for _, rule := range []fields{
		{"direction": "ingress", "source_ip_prefix": "198.51.100.9/24", "excluded": true},
		{"direction": "ingress", "source_ip_prefix": lab.OutsideAddress.Addr().String() + "/32", "destination_ip_prefix": "0.0.0.0/0"},
		{"direction": "egress", "remote_ip_prefix": "10.1.0.0/24"},
	} {
		rule["metering_label_id"] = m.label
		m.request(http.MethodPost, "metering/metering-label-rules", fields{"metering_label_rule": rule}, nil)
	}
}

func (m *metered) awaitRules() {
	m.Helper()
	m.Await(func() error { return labtest.Equal(strings.Count(m.rules(), "-A neutron-meter-r-"), 3) })
}

func (m *metered) removeLabel() {
	m.Helper()
	m.request(http.MethodDelete, "metering/metering-labels/"+m.label, nil, nil)
	m.Await(func() error { return labtest.Equal(strings.Contains(m.rules(), "neutron-meter-r-"), false) })
}

func (m *metered) exchange() error {
	const datagram = 29
	m.sent = m.sent.Plus(model.Traffic{Packets: 2, Bytes: 2 * datagram})
	return m.flow.Exchange()
}

func (m *metered) send() {
	m.Helper()
	for range 50 {
		m.Must(m.exchange())
	}
}

// receive takes the node's notifications off the queue.
func (m *metered) receive() {
	m.Helper()
	for {
		delivery, found, err := m.channel.Get("usage.info", true)
		if m.Must(err); !found {
			return
		}
		var envelope struct {
			Message string `json:"oslo.message"`
		}
		var n notification
		m.Must(json.Unmarshal(delivery.Body, &envelope))
		m.Must(json.Unmarshal([]byte(envelope.Message), &n))
		if n.Payload["host"] == m.node.Name && !slices.ContainsFunc(m.notifications, func(old notification) bool { return old.ID == n.ID }) {
			m.notifications = append(m.notifications, n)
		}
	}
}

// expectReports waits until those of the label add up to what was sent.
func (m *metered) expectReports() {
	m.Helper()
	m.AwaitThat("the traffic is reported", func() error {
		m.receive()
		var sum model.Traffic
		for _, n := range m.notifications {
			if n.Payload["label_id"] == m.label && (n.Event == "l3.meter" || n.Event == "l3.meter.label") {
				sum = sum.Plus(model.Traffic{Packets: uint64(n.Payload["pkts"].(float64)), Bytes: uint64(n.Payload["bytes"].(float64))})
			}
		}
		return labtest.Equal(sum, m.sent)
	})
}

func TestMetering(t *testing.T) { testMetering(newSite(t)) }

func testMetering(s site) {
	m := newMetered(s, shuntL2, shuntL3, shuntMetering)
	m.addLabel()
	m.awaitRules()
	m.awaitSync(m.node, shuntMetering)
	m.send()
	m.expectReports()
	m.awaitHits(m.node, m.exchange)
	m.expectReports()
	if labels := labtest.Value(m.node.MeteringStatus(m.Context()))(m).Labels; len(labels) != 1 || labels[0].FastPackets == 0 || labels[0].Traffic != m.sent {
		m.Errorf("sent %v, and status has %+v", m.sent, labels)
	}
	first := m.notifications[0]
	m.Must(labtest.Equal(fmt.Sprint(first.Publisher, " ", first.Event, " ", first.Priority), "metering."+m.node.Name+" l3.meter INFO"))

	m.Log("what is sent while the agent is dead, or the fast path is off, is counted too")
	m.send()
	m.node.running[shuntMetering].Kill()
	m.send()
	m.switchFastPath("off", m.node)
	m.send()
	m.start(m.node, shuntMetering)
	m.awaitSync(m.node, shuntMetering)
	m.expectReports()
	m.switchFastPath("on", m.node)

	m.Log("a stop reports what has been counted")
	m.send()
	m.stop(m.node, shuntMetering)
	m.expectReports()
	m.start(m.node, shuntMetering)
	m.removeLabel()
}
