package oslo

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Queues says how exchanges and queues are declared. RabbitMQ insists that all their users agree.
type Queues struct {
	// Durable, AutoDelete and Quorum apply to topics. Quorum queues are durable too.
	Durable, AutoDelete, Quorum bool
	// The limits apply to every quorum queue.
	DeliveryLimit, MaxMemoryLength, MaxMemoryBytes int

	// TransientQuorum makes quorum queues of a client's own: those of its replies and fanouts.
	TransientQuorum bool
	// StreamFanout has all clients read a fanout from one stream.
	StreamFanout bool
	// TransientTTL is how long a killed client's own queues stay, and a stream's messages. Zero is for ever.
	TransientTTL time.Duration
	// Owner, if set, is "host:process", and names a client's own queues in place of a random id.
	Owner string
}

func (q Queues) arguments(quorum bool) amqp.Table {
	args := amqp.Table{}
	if !quorum {
		return args
	}
	args[amqp.QueueTypeArg] = amqp.QueueTypeQuorum
	for name, limit := range map[string]int{
		"x-delivery-limit":       q.DeliveryLimit,
		"x-max-in-memory-length": q.MaxMemoryLength,
		"x-max-in-memory-bytes":  q.MaxMemoryBytes,
	} {
		if limit > 0 {
			args[name] = int64(limit)
		}
	}
	return args
}

const (
	matchTopics  = "amqp_durable_queues, amqp_auto_delete and rabbit_quorum_queue must equal the server's"
	matchFanouts = "rabbit_transient_quorum_queue and rabbit_transient_queues_ttl must equal the other agents'"
)

// try gives requests a channel of their own, since a refusal closes it.
func (s *session) try(requests func(*amqp.Channel) error) error {
	channel, err := s.amqp.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	return requests(channel)
}

func refused(err error, code int) bool {
	refusal, ok := errors.AsType[*amqp.Error](err)
	return ok && refusal.Code == code
}

// declareExchange reports whether the exchange is durable. Like oslo.messaging after Zed, it makes do with one that
// should be but is not: that is what a cloud has between turning durability on and emptying the broker.
func (s *session) declareExchange(name, kind string, durable, autoDelete bool) (bool, error) {
	if durable {
		err := s.try(func(c *amqp.Channel) error { return c.ExchangeDeclare(name, kind, true, autoDelete, false, false, nil) })
		if !refused(err, amqp.PreconditionFailed) {
			return true, err
		}
	}
	return false, s.channel.ExchangeDeclare(name, kind, false, autoDelete, false, false, nil)
}

func (s *session) declareTopicExchange() (durable bool, err error) {
	q := s.config.Queues
	return s.declareExchange(s.config.Exchange, amqp.ExchangeTopic, q.Durable || q.Quorum, q.AutoDelete)
}

func (s *session) declareFanout(topic string) (string, error) {
	name := topic + "_fanout"
	_, err := s.declareExchange(name, amqp.ExchangeFanout, s.durableFanouts, true)
	return name, err
}

// chooseFanoutDurability follows the server's own fanout, if it has one yet. A server that is too old to know the
// option could not send to a durable exchange, and no agent would hear from it any more.
func (s *session) chooseFanoutDurability() error {
	if s.durableFanouts = s.config.Queues.TransientQuorum; !s.durableFanouts || s.config.ServerTopic == "" {
		return nil
	}
	name := s.config.ServerTopic + "_fanout"
	err := s.try(func(c *amqp.Channel) error {
		if err := c.ExchangeDeclarePassive(name, amqp.ExchangeFanout, true, true, false, false, nil); err != nil {
			return err
		}
		return c.ExchangeDeclare(name, amqp.ExchangeFanout, true, true, false, false, nil)
	})
	switch {
	case refused(err, amqp.PreconditionFailed):
		s.log.Warn("the server does not use rabbit_transient_quorum_queue; turn it off for this agent too")
		s.durableFanouts = false
	case err != nil && !refused(err, amqp.NotFound):
		return fmt.Errorf("look at exchange %s: %w", name, err)
	}
	return nil
}

// declareQueues declares every queue and starts to read it.
func (s *session) declareQueues() (err error) {
	if s.durableTopics, err = s.declareTopicExchange(); err != nil {
		return fmt.Errorf("declare exchange %s (%s): %w", s.config.Exchange, matchTopics, err)
	}
	if err := s.chooseFanoutDurability(); err != nil {
		return err
	}
	if s.replyQueue, err = s.declareOwn("reply"); err == nil {
		err = s.consume(s.replyQueue, nil, s.receiveReply)
	}
	if err != nil {
		return fmt.Errorf("listen for replies: %w", err)
	}
	for _, e := range s.endpoints {
		serve := func(body []byte) error { return s.serve(e, body) }
		var topics []string
		if e.Server != "" {
			topics = []string{e.Topic, e.Topic + "." + e.Server}
		}
		for _, name := range topics {
			if err := s.listenOnTopic(name, serve); err != nil {
				return fmt.Errorf("listen on queue %s (%s): %w", name, matchTopics, err)
			}
		}
		if err := s.listenOnFanout(e.Topic, serve); err != nil {
			return fmt.Errorf("listen on the fanout of %s (%s): %w", e.Topic, matchFanouts, err)
		}
	}
	return nil
}

// declareQueue replaces a classic queue that the broker's cluster has left stopped while it lost a node. Such a queue can
// be neither read nor declared, and the agent would hear nothing.
func (s *session) declareQueue(name string, durable, autoDelete bool, args amqp.Table) (queue amqp.Queue, err error) {
	declare := func(c *amqp.Channel) (err error) {
		queue, err = c.QueueDeclare(name, durable, autoDelete, false, false, args)
		return err
	}
	err = s.try(declare)
	if !refused(err, amqp.NotFound) || args[amqp.QueueTypeArg] != nil {
		return queue, err
	}
	s.log.Warn("replacing a queue that is stuck on a node of the broker", "queue", name, "error", err)
	err = s.try(func(c *amqp.Channel) error {
		if _, err := c.QueueDelete(name, false, false, false); err != nil {
			return err
		}
		return declare(c)
	})
	return queue, err
}

func (s *session) declareTopicQueue(name string) error {
	q := s.config.Queues
	if _, err := s.declareQueue(name, s.durableTopics || q.Quorum, q.AutoDelete, q.arguments(q.Quorum)); err != nil {
		return err
	}
	return s.channel.QueueBind(name, name, s.config.Exchange, false, nil)
}

func (s *session) listenOnTopic(name string, handle func([]byte) error) error {
	if err := s.declareTopicQueue(name); err != nil {
		return err
	}
	return s.consume(name, nil, handle)
}

// listenOnFanout hands over only what is sent from now on. A backlog is of no use to a client that resynchronises
// whenever it connects, and would undo what that brings.
func (s *session) listenOnFanout(topic string, handle func([]byte) error) error {
	exchange, err := s.declareFanout(topic)
	if err != nil {
		return err
	}
	var name string
	var consumer amqp.Table
	switch q := s.config.Queues; {
	case q.StreamFanout:
		name, consumer = exchange, amqp.Table{"x-stream-offset": "next"}
		args := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeStream}
		if q.TransientTTL > 0 {
			args[amqp.StreamMaxAgeArg] = fmt.Sprintf("%.0fs", q.TransientTTL.Seconds())
		}
		_, err = s.channel.QueueDeclare(name, true, false, false, false, args)
	case q.TransientQuorum || q.Owner != "":
		if name, err = s.declareOwn(exchange); err == nil {
			_, err = s.channel.QueuePurge(name, false)
		}
	default:
		// An exclusive queue goes with its connection, so not even a killed client leaves one to fill up.
		name = exchange + "_" + newID()
		_, err = s.channel.QueueDeclare(name, false, false, true, false, nil)
	}
	if err != nil {
		return err
	}
	if err := s.channel.QueueBind(name, topic, exchange, false, nil); err != nil {
		return err
	}
	return s.consume(name, consumer, handle)
}

// maxNamesakes bounds the search for a free name.
const maxNamesakes = 64

// declareOwn declares the queue that this client alone reads for a purpose, and returns its name. The name outlives a
// connection: a server that finds a reply queue gone retries its reply for a minute.
func (s *session) declareOwn(purpose string) (string, error) {
	q := s.config.Queues
	args := q.arguments(q.TransientQuorum)
	if q.TransientTTL > 0 {
		args[amqp.QueueTTLArg] = q.TransientTTL.Milliseconds()
	}
	for counter := 1; counter <= maxNamesakes; counter++ {
		name, known := s.ownQueues[purpose]
		switch {
		case known:
		case q.Owner == "":
			name = purpose + "_" + newID()
		default:
			name = purpose + "_" + q.Owner + ":" + strconv.Itoa(counter)
		}
		queue, err := s.declareQueue(name, q.TransientQuorum, false, args)
		if err != nil {
			return "", err
		}
		// Two processes may have been given one name, and must not take each other's messages.
		if known || queue.Consumers == 0 {
			s.ownQueues[purpose] = name
			return name, nil
		}
	}
	return "", fmt.Errorf("%d other clients are called %s; give each its own hostname or processname", maxNamesakes, q.Owner)
}

// deleteOwnQueues leaves the broker nothing to fill for a client that has stopped.
func (s *session) deleteOwnQueues() {
	for _, name := range s.ownQueues {
		if _, err := s.channel.QueueDelete(name, false, false, false); err != nil {
			s.log.Warn("queues are left to expire", "queue", name, "error", err)
			return
		}
	}
}
