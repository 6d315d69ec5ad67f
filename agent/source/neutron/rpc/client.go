// Package rpc speaks to neutron-server for all agents: calls, heartbeats, versioned objects and the values in them.
package rpc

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
	// Health may be nil. While it fails no heartbeat is sent, which is the only way to tell the server that the node
	// should get no more work. It must not block.
	Health func() error
	// Report may be nil. It is called for each heartbeat.
	Report func() model.FleetReport
	// AvailabilityZone and VhostUserSocketDir are only passed on in heartbeats.
	AvailabilityZone, VhostUserSocketDir string
	// ResourceProviders is passed on in the L2 agent's heartbeat.
	ResourceProviders model.ResourceProviders
}

// PluginTopic is where the server's core plugin listens.
const PluginTopic = "q-plugin"

// Client is what the sources need of the server: calls, heartbeats, and word of when to resynchronise.
type Client struct {
	Settings Settings
	// Exchange makes one call. It is the connection's, but for tests that choose the replies.
	Exchange func(ctx context.Context, r oslo.Request, result any) error
	Log      *slog.Logger
	conn     *oslo.Conn
	// withholding says that Settings.Health has failed. It belongs to the heartbeats' goroutine.
	withholding bool

	mu       sync.Mutex
	timeouts map[string]time.Duration
	// silence says why the last heartbeat was not answered.
	silence error
	// unknownVersions has the types that the server has sent in a version whose pushes are not listened for.
	unknownVersions map[Resource]bool
	release         model.Release
}

// New checks the settings, and dials nothing. The broker lists the connection under name.
func New(name string, settings Settings, log *slog.Logger, endpoints ...oslo.Endpoint) (*Client, error) {
	if settings.ResponseTimeout <= 0 {
		return nil, errors.New("rpc_response_timeout must be at least 1")
	}
	settings.Broker.Name = name
	conn, err := oslo.New(settings.Broker, log, endpoints...)
	if err != nil {
		return nil, err
	}
	return &Client{
		Settings:        settings,
		conn:            conn,
		Exchange:        conn.Call,
		Log:             log,
		timeouts:        map[string]time.Duration{},
		unknownVersions: map[Resource]bool{},
		silence:         errors.New("neutron-server has not answered a heartbeat yet"),
	}, nil
}

// Call waits longer each time that a method has timed out: asking an overloaded server again and again, and never
// waiting for the answer, would only add to its load.
func (c *Client) Call(ctx context.Context, r oslo.Request, result any) error {
	c.mu.Lock()
	timeout := max(c.timeouts[r.Method], c.Settings.ResponseTimeout)
	c.mu.Unlock()

	callCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := c.Exchange(callCtx, r, result)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		c.mu.Lock()
		c.timeouts[r.Method] = min(2*timeout, c.Settings.MaxResponseTimeout)
		c.mu.Unlock()
	}
	return err
}

// CallForList refuses null for a list. Taken for an empty one, it would say that everything has been deleted.
func CallForList[T any](ctx context.Context, c *Client, r oslo.Request) ([]T, error) {
	var list []T
	if err := c.Call(ctx, r, &list); err != nil {
		return nil, err
	}
	if list == nil {
		return nil, fmt.Errorf("%s returned no list", r.Method)
	}
	return list, nil
}

// Online reports whether the broker is connected.
func (c *Client) Online() bool { return c.conn.Err() == nil }

// Status is connected when the broker is, and the server has answered the last heartbeat.
func (c *Client) Status() model.SourceStatus {
	err := c.conn.Err()
	if err == nil {
		c.mu.Lock()
		err = c.silence
		c.mu.Unlock()
	}
	status := model.SourceStatus{Kind: "neutron", Location: c.conn.Location(), Connected: err == nil}
	if err != nil {
		status.Error = err.Error()
	}
	return status
}

// TryLogins connects once to each broker.
func (c *Client) TryLogins(ctx context.Context) []oslo.Login { return c.conn.TryLogins(ctx) }

// Open connects, and makes sure that the server answers and is not too old.
// After that, calls may be made until stop is called. Unlike Keep it sends no heartbeat, so it leaves no trace.
func (c *Client) Open(ctx context.Context) (stop func(), err error) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.conn.Run(ctx)
	}()
	stop = func() {
		cancel()
		<-done
	}
	select {
	case <-c.conn.Connected():
		err = c.admitServer(ctx)
	case <-time.After(c.Settings.ResponseTimeout):
		err = fmt.Errorf("connect in time: %w", errors.Join(context.DeadlineExceeded, c.conn.Err()))
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}
