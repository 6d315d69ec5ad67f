package oslo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// ErrNoServer is returned by a call to a topic that has no queue: its server has not connected to this broker yet.
var ErrNoServer = errors.New("no server listens on the topic")

// Request names a remote method and its arguments.
type Request struct {
	Topic string
	// Server picks one server of the topic. If it is empty, any will do.
	Server string
	Method string
	// Version is the least version of the topic's interface that has the method, such as "1.4".
	Version string
	// Namespace is empty unless the method is in a separate part of the interface.
	Namespace string
	// Args must encode to a JSON object. Nil stands for no arguments.
	Args any
}

func (r Request) routingKey() string {
	if r.Server == "" {
		return r.Topic
	}
	return r.Topic + "." + r.Server
}

func (r Request) message() (request, error) {
	args := json.RawMessage("{}")
	if r.Args != nil {
		var err error
		if args, err = json.Marshal(r.Args); err != nil {
			return request{}, err
		}
	}
	return request{
		Method: r.Method, Args: args, Version: r.Version, Namespace: r.Namespace,
		UniqueID: newID(), IsAdmin: true, RequestID: "req-" + NewUUID(),
	}, nil
}

// outcome ends a call.
type outcome struct {
	reply reply
	err   error
}

// Call runs a method and decodes what it returns into result, unless that is nil. The deadline of ctx is the
// time-out, after which the broker also drops the request. An exception comes back as a *RemoteError.
func (c *Conn) Call(ctx context.Context, r Request, result any) error {
	start := time.Now()
	err := c.call(ctx, r, result)
	if called := c.config.Observer.Called; called != nil {
		called(r.Method, time.Since(start), err)
	}
	if err != nil {
		return fmt.Errorf("call %s on %s: %w", r.Method, r.routingKey(), err)
	}
	return nil
}

func (c *Conn) call(ctx context.Context, r Request, result any) error {
	s, err := c.current()
	if err != nil {
		return err
	}
	message, err := r.message()
	if err != nil {
		return err
	}
	message.MessageID, message.ReplyQueue = newID(), s.replyQueue
	done := make(chan outcome, 1)
	s.calls.Store(message.MessageID, done)
	defer s.calls.Delete(message.MessageID)

	// The correlation id only serves to recognise the request if the broker returns it.
	properties := amqp.Publishing{CorrelationId: message.MessageID}
	if deadline, ok := ctx.Deadline(); ok {
		properties.Expiration = strconv.FormatInt(max(time.Until(deadline).Milliseconds(), 1), 10)
	}
	if err := s.publish(ctx, c.config.Exchange, r.routingKey(), properties, message); err != nil {
		return err
	}
	select {
	case o := <-done:
		if o.err != nil {
			return o.err
		}
		return o.reply.decode(result)
	case <-ctx.Done():
		return fmt.Errorf("no reply: %w", ctx.Err())
	case <-s.ctx.Done():
		return ErrDisconnected
	}
}

// Cast runs a method on one server, and waits only until the broker has the request.
func (c *Conn) Cast(ctx context.Context, r Request) error {
	return c.cast(ctx, r, func(*session) (string, error) { return c.config.Exchange, nil })
}

// Fanout is Cast to every server of the topic.
func (c *Conn) Fanout(ctx context.Context, r Request) error {
	return c.cast(ctx, r, func(s *session) (string, error) { return s.declareFanout(r.Topic) })
}

func (c *Conn) cast(ctx context.Context, r Request, exchangeOf func(*session) (string, error)) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("cast %s to %s: %w", r.Method, r.routingKey(), err)
		}
	}()
	s, err := c.current()
	if err != nil {
		return err
	}
	message, err := r.message()
	if err != nil {
		return err
	}
	exchange, err := exchangeOf(s)
	if err != nil {
		return err
	}
	return s.publish(ctx, exchange, r.routingKey(), amqp.Publishing{}, message)
}

// publish returns when the broker has confirmed the message.
func (s *session) publish(ctx context.Context, exchange, key string, p amqp.Publishing, message any) (err error) {
	if p.Body, err = seal(message, s.config.MaxMessageSize); err != nil {
		return err
	}
	return s.send(ctx, exchange, key, p)
}

// send is publish for a finished body.
func (s *session) send(ctx context.Context, exchange, key string, p amqp.Publishing) error {
	p.ContentType, p.ContentEncoding, p.DeliveryMode = "application/json", "utf-8", amqp.Persistent
	if err := ctx.Err(); err != nil {
		return err
	}
	mandatory := p.CorrelationId != ""
	confirmation, err := s.channel.PublishWithDeferredConfirm(exchange, key, mandatory, false, p)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDisconnected, err)
	}
	select {
	case <-confirmation.Done():
		if confirmation.Acked() {
			return nil
		}
		if !s.channel.IsClosed() {
			return errors.New("the broker refused the message")
		}
	case <-ctx.Done():
		return fmt.Errorf("the broker has not taken the message: %w", ctx.Err())
	case <-s.ctx.Done():
	}
	return ErrDisconnected
}

func (s *session) receiveReply(body []byte) error {
	var r reply
	err := unseal(body, s.config.MaxMessageSize, &r)
	if err == nil && r.MessageID == "" {
		return errors.New("the reply names no call")
	}
	if err != nil || r.Ending || r.Failure != nil {
		s.finishCall(r.MessageID, outcome{r, err})
	}
	return err
}

// finishCall ignores a second reply, and one whose caller has given up.
func (s *session) finishCall(id string, o outcome) {
	if done, ok := s.calls.LoadAndDelete(id); ok {
		done.(chan outcome) <- o
	}
}
