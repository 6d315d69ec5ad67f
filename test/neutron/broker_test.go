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
)

const certificateBrokerConfig = `listeners.tcp.1 = ` + brokerAddress + `
listeners.ssl.1 = ` + brokerTLSAddress + `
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
default_pass = ` + brokerPassword + `
log.console = true
log.file = false
`

// newBareSite returns a controller on which nothing runs.
func newBareSite(t *testing.T) site {
	s := site{&cloud{Lab: labtest.New(t)}, t}
	s.controller = must(s.AddHost("controller"))(t)
	return s
}

const transientTTL = 30 * time.Minute

func (s site) shout(from client, topic, text string) {
	s.Helper()
	s.check(from.Fanout(s.Context(), oslo.Request{Topic: topic, Method: "echo", Args: note{text}}))
}

func (s site) awaitNotes(notes *transcript, want string) {
	s.Helper()
	s.await("the last fanout is heard", func() error { return equal(len(notes.String()) >= len(want), true) })
	s.check(equal(notes.String(), want))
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
	s.check(stock.ExchangeDeclare("raft_fanout", "fanout", true, true, false, false, nil))
	for _, name := range []string{reply, fanout} {
		must(stock.QueueDeclare(name, true, false, false, false, args))(s)
	}
	s.check(stock.QueueBind(fanout, "raft", "raft_fanout", false, nil))
	sender := s.connect(oslo.Config{Exchange: "raft", Queues: oslo.Queues{Quorum: true, TransientQuorum: true}})
	s.shout(sender, "raft", "stale")

	endpoint, notes := notebook("raft")
	c := s.connect(config, endpoint)
	s.shout(sender, "raft", "fresh")
	s.awaitNotes(notes, "fresh;")
	for _, name := range []string{reply, fanout} {
		s.check(equal(must(stock.QueueDeclare(name, true, false, false, false, args))(s).Consumers, 1))
	}
	s.check(c.Call(s.Context(), oslo.Request{Topic: "raft", Server: "go", Method: "echo", Args: note{"call"}}, nil))

	c.stop()
	s.check(errors.Join(equal(s.hasQueue(reply), false), equal(s.hasQueue(fanout), false), equal(s.hasQueue("raft.go"), true)))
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
	s.check(stock.ExchangeDeclare("river_fanout", "fanout", true, true, false, false, nil))
	must(stock.QueueDeclare("river_fanout", true, false, false, false, amqp.Table{"x-queue-type": "stream", "x-max-age": "1800s"}))(s)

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
			queue := must(stock.QueueDeclare(name, false, false, false, false, amqp.Table{"x-expires": int32(1800000)}))(s)
			s.check(equal(queue.Consumers, 1))
		}
	}
	expectOneReader()

	// A new connection keeps the names.
	must(stock.QueueDelete("named.go", false, false, false))(s)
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
	python := must(s.controller.Start("peer", s.peer("", "serve", "zed", "python")...))(s)
	defer python.Kill()
	s.await("the peer serves", func() error { return cmp.Or(python.Exited(), contains(python.Log(), "serving")) })
	endpoint, notes := notebook("pushed")
	c := s.connect(oslo.Config{ServerTopic: "zed", Queues: oslo.Queues{TransientQuorum: true, StreamFanout: true}}, endpoint)
	s.check(contains(c.log.String(), "the server does not use rabbit_transient_quorum_queue"))
	must(s.controller.Run(s.Context(), s.peer("", "fanout", "pushed", "", "from Zed")...))(s)
	s.awaitNotes(notes, "from Zed;")
}

func (s site) testCompression() {
	endpoint, _ := notebook("squeezed")
	s.connect(oslo.Config{}, endpoint)
	for _, method := range []string{"gzip", "bzip2"} {
		options := "rpc_response_timeout = 30\n[oslo_messaging_rabbit]\nkombu_compression = " + method + "\n"
		s.check(contains(must(s.controller.Run(s.Context(), s.peer(options, "call", "squeezed", "go", "fail")...))(s), "out of ink"))
	}
}

// The peer and shunt check read one URL: two hosts of which one is down, a virtual host, and TLS in the query.
func (s site) testOptionsInTheURL(files pki) {
	must(s.rabbitmqctl(s.Context(), "add_vhost", "cell 1"))(s)
	must(s.rabbitmqctl(s.Context(), "set_permissions", "-p", "cell 1", "lab", ".*", ".*", ".*"))(s)
	query := "/cell%201?ssl=1&rabbit_quorum_queue=true&ssl_ca_file=" + files.ca
	certificate := "&ssl_cert_file=" + files.certificate + "&ssl_key_file=" + files.key
	hosts := "rabbit://" + credentials + "10.90.0.1:1," + credentials + brokerTLSAddress
	python := must(s.controller.Start("peer", s.peer("transport_url = "+hosts+query+certificate+"\n", "serve", "cell", "python")...))(s)
	defer python.Kill()
	s.await("the peer serves", func() error { return cmp.Or(python.Exited(), contains(python.Log(), "serving")) })

	const loggedIn = "logged in to " + brokerTLSAddress
	stranger := "rabbit://nobody:wrong-secret@" + brokerTLSAddress + query + certificate
	for url, want := range map[string]string{
		hosts + query + certificate: loggedIn,
		hosts + query + certificate + "&ssl_enforce_hostname_verification=true": loggedIn,
		stranger + "&rabbit_login_method=EXTERNAL":                              loggedIn,
		stranger:      "login refused",
		hosts + query: brokerTLSAddress + ": ",
		hosts + strings.Replace(query, "queue=true", "queue=false", 1) + certificate: "wrong exchange",
	} {
		const path = lab.StateDir + "/url.conf"
		s.check(s.controller.WriteFile(path, "[DEFAULT]\ntransport_url = "+url+"\n[ovs]\novsdb_timeout = 1\n"))
		// The check fails in any case: there is no server and no Open vSwitch.
		output, _ := s.controller.Run(s.Context(), labtest.Binary(s), "check", "--config-file", path)
		if !strings.Contains(output, want) || want != loggedIn && strings.Contains(output, loggedIn) ||
			strings.Contains(output, "s3cr") || strings.Contains(output, "wrong-secret") {
			s.Errorf("%s: want %q and no password, got:\n%s", url, want, output)
		}
	}
}
