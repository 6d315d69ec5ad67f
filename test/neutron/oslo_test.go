//go:build e2e

package neutron

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/oslo"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

//go:embed testdata/peer.py
var peerScript string

var serverIsAlive = oslo.Request{Topic: "q-reports-plugin", Method: "has_alive_neutron_server", Version: "1.2"}

// client is an RPC connection from the controller.
type client struct {
	*oslo.Conn
	stop func()
	log  *transcript
}

// transcript is text that one goroutine writes while another reads it.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

func (s site) startClient(config oslo.Config, endpoints ...oslo.Endpoint) client {
	s.Helper()
	config.TransportURL, config.Dial = cmp.Or(config.TransportURL, controller.TransportURL), s.controller.Dial
	log := new(transcript)
	conn := labtest.Value(oslo.New(config, slog.New(slog.NewTextHandler(log, nil)), endpoints...))(s)
	return client{conn, s.Background(conn.Run), log}
}

func (s site) connect(config oslo.Config, endpoints ...oslo.Endpoint) client {
	s.Helper()
	c := s.startClient(config, endpoints...)
	s.awaitConnection(c)
	return c
}

func (s site) awaitConnection(c client) {
	s.Helper()
	select {
	case <-c.Connected():
	case <-time.After(patience):
		s.Fatalf("no connection: %v\n%s", c.Err(), c.log)
	}
}

// amqpChannel is a plain AMQP client.
func (s site) amqpChannel() *amqp.Channel {
	s.Helper()
	conn := labtest.Value(amqp.DialConfig("amqp://"+controller.Credentials+controller.BrokerAddress+"/", amqp.Config{
		Dial: func(network, address string) (net.Conn, error) {
			return s.controller.Dial(s.Context(), network, address)
		},
	}))(s)
	s.Cleanup(func() { conn.Close() })
	return labtest.Value(conn.Channel())(s)
}

// peer returns the command line of the Python peer, which reads options after the cloud's transport_url.
func (s site) peer(options string, args ...string) []string {
	const script, config = lab.StateDir + "/peer.py", lab.StateDir + "/peer.conf"
	s.Must(s.controller.WriteFile(script, peerScript))
	s.Must(s.controller.WriteFile(config, "[DEFAULT]\ntransport_url = "+controller.TransportURL+"\n"+options))
	return append([]string{"/usr/bin/python3", script, config}, args...)
}

// probe calls a method as a Kubernetes health probe does, and returns what it got.
func (s site) probe(topic, server, method string) string {
	s.Helper()
	return labtest.Value(s.controller.Run(s.Context(), s.peer("", "call", topic, server, method)...))(s)
}

type note struct {
	Text string `json:"text"`
}

// notebook serves, as the server "go", a method that writes its text down.
func notebook(topic string) (oslo.Endpoint, *transcript) {
	notes := new(transcript)
	return oslo.Endpoint{Topic: topic, Server: "go", Version: "1.0", Methods: map[string]oslo.Method{
		"echo": oslo.Handle(func(_ context.Context, n note) error {
			_, err := fmt.Fprintf(notes, "%s;", n.Text)
			return err
		}),
		"fail": oslo.Handle(func(context.Context, struct{}) error { return errors.New("out of ink") }),
	}}, notes
}

func TestCallsToTheServer(t *testing.T) {
	s := newSite(t)
	c := s.connect(oslo.Config{MaxMessageSize: 1 << 16})
	var alive bool
	s.AwaitThat("the server answers", func() error { return c.Call(t.Context(), serverIsAlive, &alive) })
	s.Must(labtest.Equal(alive, true))

	for class, request := range map[string]oslo.Request{
		"NoSuchMethod":       {Topic: "q-plugin", Method: "no_such_method"},
		"UnsupportedVersion": {Topic: "q-plugin", Method: "tunnel_sync", Version: "1.99"},
		"InvalidInput":       {Topic: "q-plugin", Method: "tunnel_sync", Version: "1.4"},
	} {
		s.AwaitThat("the server raises "+class, func() error {
			err := c.Call(t.Context(), request, nil)
			if remote, ok := errors.AsType[*oslo.RemoteError](err); ok {
				return labtest.Equal(remote.Class, class)
			}
			return fmt.Errorf("got %w", err)
		})
	}
	for want, request := range map[error]oslo.Request{
		oslo.ErrNoServer: {Topic: "nobody", Method: "echo"},
		oslo.ErrTooLarge: {Topic: "q-plugin", Method: "echo", Args: note{strings.Repeat("x", 1<<16)}},
	} {
		if err := c.Call(t.Context(), request, nil); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

// RabbitMQ refuses to declare a queue with other properties than it has, so sharing one shows that they agree.
func TestTalksToOsloMessaging(t *testing.T) {
	s := newSite(t)
	for name, c := range map[string]struct {
		options string
		queues  oslo.Queues
	}{
		"classic": {},
		"durable": {"amqp_durable_queues = true", oslo.Queues{Durable: true}},
		"quorum":  {"rabbit_quorum_queue = true\nrabbit_quorum_delivery_limit = 3", oslo.Queues{Quorum: true, DeliveryLimit: 3}},
	} {
		s.run(name, func(s site) {
			options := fmt.Sprintf("control_exchange = %s\n[oslo_messaging_rabbit]\n%s\n", name, c.options)
			python := labtest.Value(s.controller.Start("peer", s.peer(options, "serve", name, "python")...))(s)
			defer python.Kill()
			s.AwaitThat("the peer serves", func() error { return cmp.Or(python.Exited(), labtest.Contains(python.Log(), "serving")) })
			endpoint, notes := notebook(name)
			client := s.connect(oslo.Config{Exchange: name, Queues: c.queues}, endpoint)

			echo := func(text string) oslo.Request {
				return oslo.Request{Topic: name, Server: "python", Method: "echo", Args: note{text}}
			}
			var answer string
			s.Must(client.Call(s.Context(), echo("a \"call\" ✓"), &answer))
			s.Must(labtest.Equal(answer, "a \"call\" ✓"))
			s.Must(client.Cast(s.Context(), echo("a cast")))
			s.Must(client.Fanout(s.Context(), echo("a fanout")))
			s.AwaitThat("all have heard", func() error {
				return errors.Join(labtest.Contains(python.Log(), "heard a cast"), labtest.Contains(python.Log(), "heard a fanout"),
					labtest.Equal(notes.String(), "a fanout;"))
			})

			ctx, cancel := context.WithTimeout(s.Context(), 300*time.Millisecond)
			defer cancel()
			err := client.Call(ctx, oslo.Request{Topic: name, Server: "python", Method: "hang"}, nil)
			if !errors.Is(err, context.DeadlineExceeded) {
				s.Errorf("got %v, want a time-out", err)
			}
			s.Must(client.Call(s.Context(), echo("after the time-out"), nil))
		})
	}

	mismatched := s.startClient(oslo.Config{Exchange: "durable"})
	s.AwaitThat("the options are named", func() error { return labtest.Contains(fmt.Sprint(mismatched.Err()), "amqp_durable_queues") })
}

func TestServesCalls(t *testing.T) {
	s := newSite(t)
	endpoint, _ := notebook("served")
	s.connect(oslo.Config{}, endpoint)
	for method, want := range map[string]string{
		"echo":            "None",
		"fail":            "RuntimeError out of ink",
		"pod_health_ping": "Endpoint does not support RPC method pod_health_ping",
	} {
		s.Must(labtest.Contains(s.probe("served", "go", method), want))
	}
}

func TestSurvivesBadAndRepeatedMessages(t *testing.T) {
	s := newSite(t)
	endpoint, notes := notebook("abused")
	c := s.connect(oslo.Config{MaxMessageSize: 1000}, endpoint)
	seal := func(message string) string {
		return string(labtest.Value(json.Marshal(map[string]string{"oslo.version": "2.0", "oslo.message": message}))(t))
	}
	once := seal(`{"method": "echo", "args": {"text": "once"}, "_unique_id": "1"}`)
	bad := []string{
		"\xff", `{}`, seal(`[]`), seal(`{"method": "echo", "args": 7}`), seal(`{"method": "unknown"}`),
		seal(`{"method": "echo", "args": {"text": "` + strings.Repeat("x", 1000) + `"}}`),
		seal(`{"method": "echo", "_msg_id": "1", "_reply_q": "` + strings.Repeat("x", 300) + `"}`),
	}
	channel := s.amqpChannel()
	for _, body := range append(bad, once, once, seal(`{"method": "echo", "args": {"text": "last"}}`)) {
		s.Must(channel.Publish("neutron", "abused.go", false, false, amqp.Publishing{Body: []byte(body)}))
	}
	s.AwaitThat("the last is handled", func() error { return labtest.Contains(notes.String(), "last") })
	s.Must(labtest.Equal(notes.String(), "once;last;"))
	s.Must(labtest.Equal(strings.Count(c.log.String(), "message not handled"), len(bad)))
	s.Must(labtest.Equal(strings.Count(c.log.String(), "connected to the broker"), 1))
}

func TestMovesOnToTheNextBrokerAndMendsItsQueues(t *testing.T) {
	s := newSite(t)
	endpoint, notes := notebook("mended")
	c := s.connect(oslo.Config{TransportURL: "rabbit://" + controller.Credentials + "10.90.0.1:1," + controller.Credentials + controller.BrokerAddress}, endpoint)
	labtest.Value(s.amqpChannel().QueueDelete("mended.go", false, false, false))(t)
	s.awaitConnection(c)
	s.Must(labtest.Contains(c.log.String(), "connection refused"))
	s.Must(c.Call(t.Context(), oslo.Request{Topic: "mended", Server: "go", Method: "echo", Args: note{"back"}}, nil))
	s.Must(labtest.Equal(notes.String(), "back;"))
}

func TestWrongPasswordIsReportedButNotShown(t *testing.T) {
	s := newSite(t)
	c := s.startClient(oslo.Config{TransportURL: "rabbit://lab:wrong-secret@" + controller.BrokerAddress})
	s.AwaitThat("the refusal is logged", func() error { return labtest.Contains(c.log.String(), "username or password") })
	if all := fmt.Sprint(c.log, c.Err(), c.Location()); strings.Contains(all, "wrong-secret") {
		t.Errorf("the password is in %q", all)
	}
}

func TestStoppingLeavesNoPrivateQueue(t *testing.T) {
	s := newSite(t)
	labtest.Value(s.controller.Rabbitmqctl(t.Context(), "add_vhost", "own/host"))(t)
	labtest.Value(s.controller.Rabbitmqctl(t.Context(), "set_permissions", "-p", "own/host", "lab", ".*", ".*", ".*"))(t)
	queues := func() string {
		return labtest.Value(s.controller.Rabbitmqctl(t.Context(), "list_queues", "-p", "own/host", "name"))(t)
	}
	endpoint, _ := notebook("tidy")
	c := s.connect(oslo.Config{TransportURL: controller.TransportURL + "own%2Fhost"}, endpoint)
	before := queues()
	s.Must(errors.Join(labtest.Contains(before, "reply_"), labtest.Contains(before, "tidy_fanout_")))
	c.stop()
	s.AwaitThat("only the topic's queues are left", func() error {
		after := queues()
		return errors.Join(labtest.Equal(len(strings.Fields(after)), 2), labtest.Contains(after, "tidy\n"), labtest.Contains(after, "tidy.go\n"))
	})
}
