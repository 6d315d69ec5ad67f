// Package neutron is the source that follows a neutron-server: it turns its RPC interfaces into the model.
package neutron

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// Settings says how to reach the server and how often to report to it.
type Settings struct {
	Broker oslo.Config
	// ResponseTimeout is the time-out of a call. It doubles for a method that has run into it, up to
	// MaxResponseTimeout.
	ResponseTimeout, MaxResponseTimeout time.Duration
	// ReportInterval is the time between heartbeats. With zero, one is sent only on connecting.
	ReportInterval time.Duration
	LogHeartbeats  bool
	// AvailabilityZone and VhostUserSocketDir are only passed on, in the L3 and the L2 agent's heartbeat.
	AvailabilityZone, VhostUserSocketDir string
	// ResourceProviders is passed on in the L2 agent's heartbeat.
	ResourceProviders model.ResourceProviders
}

// The server's topics.
const (
	pluginTopic   = "q-plugin"
	l3PluginTopic = "q-l3-plugin"
	reportsTopic  = "q-reports-plugin"
)

// link is what both sources need of the server: calls, heartbeats, and word of when to resynchronise.
type link struct {
	settings Settings
	conn     *oslo.Conn
	// exchange makes one call. It is conn's, but for tests that choose the replies.
	exchange func(ctx context.Context, r oslo.Request, result any) error
	log      *slog.Logger

	mu       sync.Mutex
	timeouts map[string]time.Duration
	// silence says why the last heartbeat was not answered.
	silence error
	// unknownVersions has the types that the server has sent in a version whose pushes are not listened for.
	unknownVersions map[resourceType]bool
}

func newLink(settings Settings, log *slog.Logger, endpoints []oslo.Endpoint) (*link, error) {
	if settings.ResponseTimeout <= 0 {
		return nil, errors.New("rpc_response_timeout must be at least 1")
	}
	conn, err := oslo.New(settings.Broker, log, endpoints...)
	if err != nil {
		return nil, err
	}
	return &link{
		settings: settings,
		conn:     conn,
		exchange: conn.Call,
		log:      log,
		timeouts: map[string]time.Duration{},
		silence:  errors.New("neutron-server has not answered a heartbeat yet"),
	}, nil
}

// call waits longer each time that a method has timed out: asking an overloaded server again and again, and never
// waiting for the answer, would only add to its load.
func (l *link) call(ctx context.Context, r oslo.Request, result any) error {
	l.mu.Lock()
	timeout := max(l.timeouts[r.Method], l.settings.ResponseTimeout)
	l.mu.Unlock()

	callCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := l.exchange(callCtx, r, result)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		l.mu.Lock()
		l.timeouts[r.Method] = min(2*timeout, l.settings.MaxResponseTimeout)
		l.mu.Unlock()
	}
	return err
}

// callForList refuses null for a list. Taken for an empty one, it would say that everything has been deleted.
func callForList[T any](ctx context.Context, l *link, r oslo.Request) ([]T, error) {
	var list []T
	if err := l.call(ctx, r, &list); err != nil {
		return nil, err
	}
	if list == nil {
		return nil, fmt.Errorf("%s returned no list", r.Method)
	}
	return list, nil
}

// unreachable reports whether a call failed whatever its arguments were.
func unreachable(err error) bool {
	return errors.Is(err, oslo.ErrDisconnected) || errors.Is(err, oslo.ErrNoServer)
}

// Status is connected when the broker is, and the server has answered the last heartbeat.
func (l *link) Status() model.SourceStatus {
	err := l.conn.Err()
	if err == nil {
		l.mu.Lock()
		err = l.silence
		l.mu.Unlock()
	}
	status := model.SourceStatus{Kind: "neutron", Location: l.conn.Location(), Connected: err == nil}
	if err != nil {
		status.Error = err.Error()
	}
	return status
}
