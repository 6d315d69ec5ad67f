package oslo

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	dialTimeout  = 10 * time.Second
	closeTimeout = 3 * time.Second
	// replyQueueTTL is how long the reply queue of a killed client stays: oslo.messaging's default.
	replyQueueTTL = 30 * time.Minute
	// prefetch leaves the backlog of a burst in the broker instead of in this process.
	prefetch = 128
)

// session is one TCP connection to one broker. Any error on it ends it, so there is one way to recover.
type session struct {
	*Conn
	ctx     context.Context
	end     context.CancelCauseFunc
	socket  net.Conn
	amqp    *amqp.Connection
	channel *amqp.Channel
	readers sync.WaitGroup
	calls   sync.Map // message id to chan outcome
}

func (c *Conn) dial(ctx context.Context, b broker) (*session, error) {
	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	socket, err := c.config.Dial(dialCtx, "tcp", b.address())
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(dialCtx, func() { socket.Close() })
	connection, err := c.handshake(socket, b)
	stop()
	if err != nil {
		socket.Close()
		return nil, err
	}
	s := &session{Conn: c, socket: socket, amqp: connection}
	s.ctx, s.end = context.WithCancelCause(ctx)
	// The library's requests take no context, so closing the socket is the only way to end one that hangs.
	context.AfterFunc(s.ctx, func() { time.AfterFunc(closeTimeout, func() { socket.Close() }) })
	return s, nil
}

func (c *Conn) handshake(socket net.Conn, b broker) (*amqp.Connection, error) {
	if c.config.TLS.Enabled {
		config, err := c.config.TLS.clientConfig(b.host)
		if err != nil {
			return nil, err
		}
		secure := tls.Client(socket, config)
		if err := secure.Handshake(); err != nil {
			return nil, fmt.Errorf("TLS handshake: %w", err)
		}
		socket = secure
	}
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(c.config.Name)
	return amqp.Open(socket, amqp.Config{
		SASL:       []amqp.Authentication{&amqp.PlainAuth{Username: b.user, Password: b.password}},
		Vhost:      c.url.virtualHost,
		Heartbeat:  c.config.HeartbeatTimeout,
		FrameSize:  128 << 10,
		Properties: properties,
		Locale:     "en_US",
	})
}

// listen declares every queue and starts to read it.
func (s *session) listen() (err error) {
	if s.channel, err = s.amqp.Channel(); err != nil {
		return fmt.Errorf("open channel: %w", err)
	}
	closed := s.channel.NotifyClose(make(chan *amqp.Error, 1))
	cancelled := s.channel.NotifyCancel(make(chan string))
	returned := s.channel.NotifyReturn(make(chan amqp.Return))
	s.readers.Go(func() {
		if reason := <-closed; reason != nil {
			s.end(reason)
		}
		s.end(amqp.ErrClosed)
	})
	s.readers.Go(func() {
		for queue := range cancelled {
			s.end(fmt.Errorf("queue %s was deleted or moved", queue))
		}
	})
	s.readers.Go(func() {
		for message := range returned {
			s.finishCall(message.CorrelationId, outcome{err: ErrNoServer})
		}
	})
	if err := s.channel.Confirm(false); err != nil {
		return fmt.Errorf("ask for confirmations: %w", err)
	}
	if err := s.channel.Qos(prefetch, 0, false); err != nil {
		return fmt.Errorf("set prefetch: %w", err)
	}
	queues := s.config.Queues
	err = s.channel.ExchangeDeclare(s.config.Exchange, amqp.ExchangeTopic, queues.durable(), queues.AutoDelete,
		false, false, nil)
	if err != nil {
		return fmt.Errorf("declare exchange %s (%s): %w", s.config.Exchange, matchServer, err)
	}
	if err := s.listenForReplies(); err != nil {
		return fmt.Errorf("listen for replies: %w", err)
	}
	for _, e := range s.endpoints {
		for _, name := range []string{e.Topic, e.Topic + "." + e.Server} {
			if err := s.listenOnTopic(name, e); err != nil {
				return fmt.Errorf("listen on queue %s (%s): %w", name, matchServer, err)
			}
		}
		if err := s.listenOnFanout(e); err != nil {
			return fmt.Errorf("listen on the fanout of %s: %w", e.Topic, err)
		}
	}
	return nil
}

const matchServer = "amqp_durable_queues, amqp_auto_delete and rabbit_quorum_queue must equal the server's"

func (s *session) listenForReplies() error {
	args := amqp.Table{amqp.QueueTTLArg: replyQueueTTL.Milliseconds()}
	if _, err := s.channel.QueueDeclare(s.replyQueue, false, false, false, false, args); err != nil {
		return err
	}
	return s.consume(s.replyQueue, s.receiveReply)
}

func (s *session) listenOnTopic(name string, e Endpoint) error {
	queues := s.config.Queues
	_, err := s.channel.QueueDeclare(name, queues.durable(), queues.AutoDelete, false, false, queues.arguments())
	if err != nil {
		return err
	}
	if err := s.channel.QueueBind(name, name, s.config.Exchange, false, nil); err != nil {
		return err
	}
	return s.consume(name, func(body []byte) error { return s.serve(e, body) })
}

// listenOnFanout uses an exclusive queue, which goes with its connection. Not even a killed client leaves one to
// fill up, and a backlog would be of no use to a client that has to resynchronise anyway.
func (s *session) listenOnFanout(e Endpoint) error {
	exchange, err := s.declareFanout(e.Topic)
	if err != nil {
		return err
	}
	name := exchange + "_" + newID()
	if _, err := s.channel.QueueDeclare(name, false, false, true, false, nil); err != nil {
		return err
	}
	if err := s.channel.QueueBind(name, e.Topic, exchange, false, nil); err != nil {
		return err
	}
	return s.consume(name, func(body []byte) error { return s.serve(e, body) })
}

func (s *session) declareFanout(topic string) (string, error) {
	name := topic + "_fanout"
	return name, s.channel.ExchangeDeclare(name, amqp.ExchangeFanout, false, true, false, false, nil)
}

// consume hands the queue's messages to handle, in order. A bad message is acknowledged too, or it would return.
func (s *session) consume(queue string, handle func(body []byte) error) error {
	deliveries, err := s.channel.Consume(queue, queue, false, false, false, false, nil)
	if err != nil {
		return err
	}
	s.readers.Go(func() {
		for delivery := range deliveries {
			if s.ctx.Err() != nil {
				continue
			}
			if err := handle(delivery.Body); err != nil && s.ctx.Err() == nil {
				s.log.Warn("message not handled", "queue", queue, "error", err)
			}
			if err := delivery.Ack(false); err != nil {
				s.end(err)
			}
		}
	})
	return nil
}

// close waits for the readers, so that no handler of this session runs beside one of the next.
func (s *session) close(final bool) {
	s.end(amqp.ErrClosed)
	if final && s.channel != nil {
		if _, err := s.channel.QueueDelete(s.replyQueue, false, false, false); err != nil {
			s.log.Warn("the reply queue is left to expire", "queue", s.replyQueue, "error", err)
		}
	}
	s.amqp.Close()
	s.socket.Close()
	s.readers.Wait()
}
