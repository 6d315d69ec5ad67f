package oslo

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	dialTimeout  = 10 * time.Second
	closeTimeout = 3 * time.Second
)

// session is one TCP connection to one broker. Any error on it ends it, so there is one way to recover.
type session struct {
	*Conn
	ctx            context.Context
	end            context.CancelCauseFunc
	socket         net.Conn
	amqp           *amqp.Connection
	channel        *amqp.Channel
	replyQueue     string
	durableTopics  bool
	durableFanouts bool
	readers        sync.WaitGroup
	calls          sync.Map // message id to chan outcome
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
		switch err := secure.Handshake(); {
		case errors.As(err, new(*tls.CertificateVerificationError)):
			return nil, fmt.Errorf("%w: %w", ErrUntrusted, err)
		case err != nil:
			return nil, fmt.Errorf("TLS handshake: %w", err)
		}
		socket = secure
	}
	logins := []amqp.Authentication{
		&amqp.PlainAuth{Username: b.user, Password: b.password}, &amqp.AMQPlainAuth{Username: b.user, Password: b.password},
	}
	if c.config.CertificateLogin {
		logins = []amqp.Authentication{&amqp.ExternalAuth{}}
	}
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(c.config.Name)
	return amqp.Open(socket, amqp.Config{
		SASL:       logins,
		Vhost:      c.url.virtualHost,
		Heartbeat:  c.config.HeartbeatTimeout,
		FrameSize:  128 << 10,
		Properties: properties,
		Locale:     "en_US",
	})
}

// listen opens the channel and starts to read every queue.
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
	if err := s.channel.Qos(s.config.Prefetch, 0, false); err != nil {
		return fmt.Errorf("set prefetch: %w", err)
	}
	return s.declareQueues()
}

// consume hands the queue's messages to handle, in order. A bad message is acknowledged too, or it would return.
func (s *session) consume(queue string, args amqp.Table, handle func(body []byte) error) error {
	deliveries, err := s.channel.Consume(queue, queue, false, false, false, false, args)
	if err != nil {
		return err
	}
	s.readers.Go(func() {
		for delivery := range deliveries {
			if s.ctx.Err() != nil {
				continue
			}
			body, err := inflate(delivery, s.config.MaxMessageSize)
			if err == nil {
				err = handle(body)
			}
			if err != nil && s.ctx.Err() == nil {
				s.log.Warn("message not handled", "queue", queue, "error", brief(err.Error()))
				if refused := s.config.Observer.Refused; refused != nil {
					refused(err)
				}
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
		s.deleteOwnQueues()
	}
	s.amqp.Close()
	s.socket.Close()
	s.readers.Wait()
}
