package metering

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// Notifier sends reports as the stock agent's notifications.
type Notifier struct {
	host     string
	settings model.NotificationSettings
	log      *slog.Logger
	// conn is nil if no driver needs the broker.
	conn *oslo.Conn
}

// NewNotifier checks the settings, and dials nothing.
func NewNotifier(host string, settings model.NotificationSettings, broker oslo.Config, log *slog.Logger) (_ *Notifier, err error) {
	n := &Notifier{host: host, settings: settings, log: log}
	if settings.NeedBroker() {
		// The agent's other connection has the queues that are named after it.
		broker.Name, broker.Queues.Owner = "shunt metering-agent's notifications on "+host, ""
		if n.conn, err = oslo.New(broker, log); err != nil {
			return nil, fmt.Errorf("notifications: %w", err)
		}
	}
	return n, nil
}

// Run keeps the connection until ctx ends.
func (n *Notifier) Run(ctx context.Context) {
	if n.conn != nil {
		n.conn.Run(ctx)
	}
}

// TryLogins connects once to each broker that is needed.
func (n *Notifier) TryLogins(ctx context.Context) []oslo.Login {
	if n.conn == nil {
		return nil
	}
	return n.conn.TryLogins(ctx)
}

// Notify gives a report to each driver. A report that is repeated has the same message id.
func (n *Notifier) Notify(ctx context.Context, usage model.Usage) error {
	id := sha256.Sum256(fmt.Append(nil, n.host, " ", usage.Resource, " ", usage.Closed.UnixNano()))
	message := oslo.Notification{
		ID:        fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:16]),
		Publisher: "metering." + n.host, Event: "l3.meter", Time: usage.Closed, Payload: n.payload(usage),
	}
	if usage.Granularity != model.ByLabelAlone {
		message.Event += "." + string(usage.Granularity)
	}
	for _, driver := range n.settings.Drivers {
		if driver == model.NotifyLog {
			continue
		}
		for _, topic := range n.settings.Topics {
			if err := n.conn.Notify(ctx, topic, message, driver == model.NotifyMessagingV2); err != nil {
				return err
			}
		}
	}
	if slices.Contains(n.settings.Drivers, model.NotifyLog) {
		n.log.Info("notification", "event_type", message.Event, "message_id", message.ID, "payload", message.Payload)
	}
	return nil
}

func (n *Notifier) payload(u model.Usage) map[string]any {
	payload := map[string]any{
		"host": n.host, "project_id": u.Project, "pkts": u.Packets, "bytes": u.Bytes,
		"first_update": u.First.Unix(), "last_update": u.Last.Unix(), "time": u.Last.Unix() - u.Since.Unix(),
	}
	if u.Label != "" {
		payload["label_id"] = u.Label
	}
	if u.Router != "" {
		payload["router_id"] = u.Router
	}
	if u.Granularity != model.ByLabelAlone {
		payload["resource_id"] = u.Resource
		if u.Label != "" {
			payload["label_name"], payload["label_shared"] = u.LabelName, u.LabelShared
		}
	}
	return payload
}
