//go:build e2e

package neutron

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/oslo"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// Port's version in other releases.
const (
	yogaPort    = "1.7"
	latestPort  = "1.10"
	unknownPort = "1.99"
)

// disguise shows the Zed server as another release, on a virtual host of its own. It passes calls and pushes of ports
// on, in that release's version only, as a server does that has not heeded an agent's heartbeat yet.
type disguise struct {
	site
	// options point an agent at it.
	options     string
	portVersion atomic.Value
	zed, other  client
	channel     *amqp.Channel
}

func (s site) addDisguise(portVersion string) *disguise {
	s.Helper()
	const host = "disguise"
	labtest.Value(s.controller.Rabbitmqctl(s.Context(), "add_vhost", host))(s)
	s.Cleanup(func() { labtest.Value(s.controller.Rabbitmqctl(context.Background(), "delete_vhost", host))(s) })
	labtest.Value(s.controller.Rabbitmqctl(s.Context(), "set_permissions", "-p", host, "lab", ".*", ".*", ".*"))(s)

	d := &disguise{site: s, options: "[DEFAULT]\ntransport_url = " + controller.TransportURL + host + "\n"}
	d.portVersion.Store(portVersion)
	d.other = s.connect(oslo.Config{TransportURL: controller.TransportURL + host})
	d.zed = s.connect(oslo.Config{}, oslo.Endpoint{
		Topic: "neutron-vo-Port-1.7", Version: "1.1", Methods: map[string]oslo.Method{"push": d.passPush},
	})
	conn := labtest.Value(amqp.DialConfig("amqp://"+controller.Credentials+controller.BrokerAddress+"/"+host, amqp.Config{
		Dial: func(network, address string) (net.Conn, error) {
			return s.controller.Dial(s.Context(), network, address)
		},
	}))(s)
	s.Cleanup(func() { conn.Close() })
	d.channel = labtest.Value(conn.Channel())(s)
	for _, topic := range []string{"q-plugin", "q-reports-plugin"} {
		labtest.Value(d.channel.QueueDeclare(topic, false, true, false, false, nil))(s)
		s.Must(d.channel.QueueBind(topic, topic, "neutron", false, nil))
		ctx, cancel := context.WithCancel(context.Background())
		calls := labtest.Value(d.channel.ConsumeWithContext(ctx, topic, "", true, false, false, false, nil))(s)
		s.Background(func(ended context.Context) {
			defer context.AfterFunc(ended, cancel)()
			for call := range calls {
				if err := d.passCall(ended, topic, call.Body); err != nil && ended.Err() == nil {
					s.Errorf("pass a call on: %v", err)
				}
			}
		})
	}
	return d
}

// convert gives every port the release's version, and a field that no release has.
func (d *disguise) convert(text json.RawMessage) json.RawMessage {
	text = bytes.ReplaceAll(text, []byte(`version": "1.7"`), []byte(`version": "`+d.portVersion.Load().(string)+`"`))
	return bytes.ReplaceAll(text, []byte(`"fixed_ips":`), []byte(`"novelty": {"a": [1]}, "fixed_ips":`))
}

func (d *disguise) passPush(ctx context.Context, args json.RawMessage) error {
	topic := "neutron-vo-Port-" + d.portVersion.Load().(string)
	return d.other.Fanout(ctx, oslo.Request{Topic: topic, Method: "push", Version: "1.1", Args: d.convert(args)})
}

func (d *disguise) passCall(ctx context.Context, topic string, body []byte) error {
	var envelope map[string]string
	if err := json.Unmarshal(body, &envelope); err != nil {
		return err
	}
	var call struct {
		Method, Version string
		Args            json.RawMessage
		ID              string `json:"_msg_id"`
		ReplyQueue      string `json:"_reply_q"`
	}
	if err := json.Unmarshal([]byte(envelope["oslo.message"]), &call); err != nil {
		return err
	}
	// Yoga is Zed without NDP proxies, so let the server refuse a type that it really lacks.
	if d.portVersion.Load() == yogaPort {
		call.Args = bytes.ReplaceAll(call.Args, []byte("NDPProxy"), []byte("Novelty"))
	}
	var result json.RawMessage
	err := d.zed.Call(ctx, oslo.Request{Topic: topic, Method: call.Method, Version: call.Version, Args: call.Args}, &result)
	reply := fields{"_msg_id": call.ID, "ending": true, "result": d.convert(result)}
	if remote, ok := errors.AsType[*oslo.RemoteError](err); ok {
		reply["result"], reply["failure"] = nil, jsonText(remote)
	} else if err != nil {
		return err
	}
	envelope["oslo.message"] = jsonText(reply)
	return d.channel.PublishWithContext(ctx, "", call.ReplyQueue, false, false, amqp.Publishing{Body: []byte(jsonText(envelope))})
}

func jsonText(value any) string {
	text, _ := json.Marshal(value) // All that it is given has come from JSON.
	return string(text)
}

func TestServersOfOtherReleases(t *testing.T) {
	s := newSite(t)
	d := s.addDisguise(yogaPort)
	n := s.addNodeWith(d.options)

	t.Log("a server older than Zed is refused, and hears no heartbeat")
	for _, p := range []program{shuntL2, shuntL3} {
		s.start(n, p)
		s.AwaitThat(p.binary+" has given up", func() error { return labtest.Equal(n.running[p].Exited() != nil, true) })
		s.Must(labtest.Equal(labtest.Value(n.running[p].Wait(t.Context()))(t), 1))
		s.Must(labtest.Contains(n.running[p].Log(), "older than Zed"))
	}
	s.Must(labtest.Equal(len(s.listAgents(t.Context(), agents.ListOpts{Host: n.Name})), 0))

	t.Log("a later server's pushes are heard")
	const warning = "later than this build"
	d.portVersion.Store(latestPort)
	s.start(n, shuntL2)
	s.awaitAlive(n, shuntL2)
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addOpenGroup()
	a, b := s.boot(n, network, group), s.boot(n, network, group)
	connection := s.talk(a, b)
	s.updatePort(b, ports.UpdateOpts{AdminStateUp: new(false)})
	s.awaitCut(a.Namespace, connection)
	s.Must(labtest.Equal(strings.Contains(n.running[shuntL2].Log(), warning), false))

	t.Log("an unknown server is polled")
	d.portVersion.Store(unknownPort)
	c := s.boot(n, network, group)
	s.Must(labtest.Contains(n.running[shuntL2].Log(), warning))
	s.updatePort(b, ports.UpdateOpts{AdminStateUp: new(true)})
	s.talk(c, b)
}
