package oslo

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Notification is an event of the priority "info".
type Notification struct {
	// ID is a UUID, by which a receiver can tell that it has had the event before.
	ID, Publisher, Event string
	Time                 time.Time
	// Payload must encode to a JSON object.
	Payload any
}

// Notify returns when the broker has the notification. Version 2 of the format has an envelope, and version 1 has none.
func (c *Conn) Notify(ctx context.Context, topic string, n Notification, enveloped bool) error {
	if err := c.notify(ctx, topic+".info", n, enveloped); err != nil {
		return fmt.Errorf("send %s to %s: %w", n.Event, topic, err)
	}
	return nil
}

func (c *Conn) notify(ctx context.Context, queue string, n Notification, enveloped bool) error {
	s, err := c.current()
	if err != nil {
		return err
	}
	// The queue keeps the notifications until a receiver comes. It is declared each time, since it may go with one.
	if err := s.declareTopicQueue(queue); err != nil {
		return fmt.Errorf("declare the queue (%s): %w", matchTopics, err)
	}
	message := map[string]any{
		"message_id": n.ID, "publisher_id": n.Publisher, "event_type": n.Event, "priority": "INFO", "payload": n.Payload,
		"timestamp":  n.Time.UTC().Format("2006-01-02 15:04:05.000000"),
		"_unique_id": strings.ReplaceAll(n.ID, "-", ""), "_context_is_admin": true, "_context_request_id": "req-" + n.ID,
	}
	if enveloped {
		return s.publish(ctx, c.config.Exchange, queue, amqp.Publishing{}, message)
	}
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return s.send(ctx, c.config.Exchange, queue, amqp.Publishing{Body: body})
}
