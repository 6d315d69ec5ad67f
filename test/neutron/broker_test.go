//go:build e2e

package neutron

import (
	"cmp"
	"errors"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/oslo"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

const certificateBrokerConfig = `listeners.tcp.1 = ` + controller.BrokerAddress + `
listeners.ssl.1 = ` + controller.BrokerTLSAddress + `
ssl_options.cacertfile = %s
ssl_options.certfile = %s
ssl_options.keyfile = %s
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
ssl_cert_login_from = common_name
auth_mechanisms.1 = AMQPLAIN
auth_mechanisms.2 = EXTERNAL
auth_mechanisms.3 = PLAIN
default_user = lab
default_pass = ` + controller.BrokerPassword + `
log.console = true
log.file = false
`

// newBareSite returns a controller on which nothing runs.
func newBareSite(t *testing.T) site {
	s := siteOf(&cloud{Lab: labtest.New(t)}, t)
	s.controller = labtest.Value(controller.Add(s.Lab, patience))(t)
	return s
}

const transientTTL = 30 * time.Minute

func (s site) shout(from client, topic, text string) {
	s.Helper()
	s.Must(from.Fanout(s.Context(), oslo.Request{Topic: topic, Method: "echo", Args: note{text}}))
}

func (s site) awaitNotes(notes *transcript, want string) {
	s.Helper()
	s.AwaitThat("the last fanout is heard", func() error { return labtest.Equal(len(notes.String()) >= len(want), true) })
	s.Must(labtest.Equal(notes.String(), want))
}

// hasQueue needs a channel of its own, which the answer "no" closes.
func (s site) hasQueue(name string) bool {
	_, err := s.amqpChannel().QueueDeclarePassive(name, false, false, false, false, nil)
	return err == nil
}

func (s site) testTransientQuorumQueues() {
	const reply, fanout = "reply_n1:agent:1", "raft_fanout_n1:agent:1"
	args := amqp.Table{"x-queue-type": "quorum", "x-expires": int32(1800000), "x-delivery-limit": int32(5)}
	config := oslo.Config{Exchange: "raft", Queues: oslo.Queues{
		Quorum: true, DeliveryLimit: 5, TransientQuorum: true, TransientTTL: transientTTL, Owner: "n1:agent",
	}}

	// A stock agent has stopped, and its queues have been filling since.
	stock := s.amqpChannel()
	s.Must(stock.ExchangeDeclare("raft_fanout", "fanout", true, true, false, false, nil))
	for _, name := range []string{reply, fanout} {
		labtest.Value(stock.QueueDeclare(name, true, false, false, false, args))(s)
	}
	s.Must(stock.QueueBind(fanout, "raft", "raft_fanout", false, nil))
	sender := s.connect(oslo.Config{Exchange: "raft", Queues: oslo.Queues{Quorum: true, TransientQuorum: true}})
	s.shout(sender, "raft", "stale")

	endpoint, notes := notebook("raft")
	c := s.connect(config, endpoint)
	s.shout(sender, "raft", "fresh")
	s.awaitNotes(notes, "fresh;")
	for _, name := range []string{reply, fanout} {
		s.Must(labtest.Equal(labtest.Value(stock.QueueDeclare(name, true, false, false, false, args))(s).Consumers, 1))
	}
	s.Must(c.Call(s.Context(), oslo.Request{Topic: "raft", Server: "go", Method: "echo", Args: note{"call"}}, nil))

	c.stop()
	s.Must(errors.Join(labtest.Equal(s.hasQueue(reply), false), labtest.Equal(s.hasQueue(fanout), false), labtest.Equal(s.hasQueue("raft.go"), true)))
}

func (s site) testStreamFanout() {
	config := oslo.Config{ServerTopic: "river", Prefetch: 2, Queues: oslo.Queues{TransientQuorum: true, StreamFanout: true, TransientTTL: transientTTL}}
	endpoint, early := notebook("river")
	first := s.connect(config, endpoint)
	s.shout(first, "river", "1")
	s.awaitNotes(early, "1;")

	endpoint, late := notebook("river")
	endpoint.Server = ""
	second := s.connect(config, endpoint)
	for _, text := range []string{"2", "3", "4", "5"} {
		s.shout(second, "river", text)
	}
	s.awaitNotes(early, "1;2;3;4;5;")
	s.awaitNotes(late, "2;3;4;5;")

	stock := s.amqpChannel()
	s.Must(stock.ExchangeDeclare("river_fanout", "fanout", true, true, false, false, nil))
	labtest.Value(stock.QueueDeclare("river_fanout", true, false, false, false, amqp.Table{"x-queue-type": "stream", "x-max-age": "1800s"}))(s)

	// The stream is everybody's.
	first.stop()
	s.shout(second, "river", "6")
	s.awaitNotes(late, "2;3;4;5;6;")
}

func (s site) testQueueNames() {
	config := oslo.Config{Queues: oslo.Queues{TransientTTL: transientTTL, Owner: "n2:agent"}}
	endpoint, notes := notebook("named")
	first := s.connect(config, endpoint)
	endpoint, namesakeNotes := notebook("named")
	endpoint.Server = "namesake"
	namesake := s.connect(config, endpoint)
	stock := s.amqpChannel()
	expectOneReader := func() {
		s.Helper()
		for _, name := range []string{"reply_n2:agent:1", "named_fanout_n2:agent:1", "reply_n2:agent:2", "named_fanout_n2:agent:2"} {
			queue := labtest.Value(stock.QueueDeclare(name, false, false, false, false, amqp.Table{"x-expires": int32(1800000)}))(s)
			s.Must(labtest.Equal(queue.Consumers, 1))
		}
	}
	expectOneReader()

	// A new connection keeps the names.
	labtest.Value(stock.QueueDelete("named.go", false, false, false))(s)
	s.awaitConnection(first)
	expectOneReader()
	s.shout(namesake, "named", "to both")
	s.awaitNotes(notes, "to both;")
	s.awaitNotes(namesakeNotes, "to both;")
}

func (s site) testExchangesThatAreNotDurable() {
	endpoint, _ := notebook("frail")
	old := s.connect(oslo.Config{Exchange: "frail"}, endpoint)
	endpoint, notes := notebook("frail")
	s.connect(oslo.Config{Exchange: "frail", Queues: oslo.Queues{Durable: true, TransientQuorum: true}}, endpoint)
	s.shout(old, "frail", "heard")
	s.awaitNotes(notes, "heard;")
}

func (s site) testServerThatIgnoresTheOptions() {
	python := labtest.Value(s.controller.Start("peer", s.peer("", "serve", "zed", "python")...))(s)
	defer python.Kill()
	s.AwaitThat("the peer serves", func() error { return cmp.Or(python.Exited(), labtest.Contains(python.Log(), "serving")) })
	endpoint, notes := notebook("pushed")
	c := s.connect(oslo.Config{ServerTopic: "zed", Queues: oslo.Queues{TransientQuorum: true, StreamFanout: true}}, endpoint)
	s.Must(labtest.Contains(c.log.String(), "the server does not use rabbit_transient_quorum_queue"))
	labtest.Value(s.controller.Run(s.Context(), s.peer("", "fanout", "pushed", "", "from Zed")...))(s)
	s.awaitNotes(notes, "from Zed;")
}

func (s site) testCompression() {
	endpoint, _ := notebook("squeezed")
	s.connect(oslo.Config{}, endpoint)
	for _, method := range []string{"gzip", "bzip2"} {
		options := "rpc_response_timeout = 30\n[oslo_messaging_rabbit]\nkombu_compression = " + method + "\n"
		s.Must(labtest.Contains(labtest.Value(s.controller.Run(s.Context(), s.peer(options, "call", "squeezed", "go", "fail")...))(s), "out of ink"))
	}
}

// The peer and shunt check read one URL: two hosts of which one is down, a virtual host, and TLS in the query.
func (s site) testOptionsInTheURL(files pki) {
	labtest.Value(s.controller.Rabbitmqctl(s.Context(), "add_vhost", "cell 1"))(s)
	labtest.Value(s.controller.Rabbitmqctl(s.Context(), "set_permissions", "-p", "cell 1", "lab", ".*", ".*", ".*"))(s)
	query := "/cell%201?ssl=1&rabbit_quorum_queue=true&ssl_ca_file=" + files.ca
	certificate := "&ssl_cert_file=" + files.certificate + "&ssl_key_file=" + files.key
	hosts := "rabbit://" + controller.Credentials + "10.90.0.1:1," + controller.Credentials + controller.BrokerTLSAddress
	python := labtest.Value(s.controller.Start("peer", s.peer("transport_url = "+hosts+query+certificate+"\n", "serve", "cell", "python")...))(s)
	defer python.Kill()
	s.AwaitThat("the peer serves", func() error { return cmp.Or(python.Exited(), labtest.Contains(python.Log(), "serving")) })

	const loggedIn = "logged in to " + controller.BrokerTLSAddress
	stranger := "rabbit://nobody:wrong-secret@" + controller.BrokerTLSAddress + query + certificate
	for url, want := range map[string]string{
		hosts + query + certificate: loggedIn,
		hosts + query + certificate + "&ssl_enforce_hostname_verification=true": loggedIn,
		stranger + "&rabbit_login_method=EXTERNAL":                              loggedIn,
		stranger:      "login refused",
		hosts + query: controller.BrokerTLSAddress + ": ",
		hosts + strings.Replace(query, "queue=true", "queue=false", 1) + certificate: "wrong exchange",
	} {
		const path = lab.StateDir + "/url.conf"
		s.Must(s.controller.WriteFile(path, "[DEFAULT]\ntransport_url = "+url+"\n[ovs]\novsdb_timeout = 1\n"))
		// The check fails in any case: there is no server and no Open vSwitch.
		output, _ := s.controller.Run(s.Context(), labtest.Binary(s), "check", "--config-file", path)
		if !strings.Contains(output, want) || want != loggedIn && strings.Contains(output, loggedIn) ||
			strings.Contains(output, "s3cr") || strings.Contains(output, "wrong-secret") {
			s.Errorf("%s: want %q and no password, got:\n%s", url, want, output)
		}
	}
}
