package oslo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"shunt/agent/backoff"
)

// ErrDisconnected is returned while there is no connection, and by calls that were under way when it broke.
var ErrDisconnected = errors.New("not connected to the broker")

// Conn is a connection to RabbitMQ that mends itself. Its methods are safe for concurrent use.
type Conn struct {
	config    Config
	url       transportURL
	log       *slog.Logger
	endpoints []Endpoint
	// ownQueues holds the names that declareOwn has chosen. Only Run touches it.
	ownQueues map[string]string
	connected chan struct{}
	seen      recentIDs

	mu      sync.Mutex
	session *session
	// failure says why session is nil.
	failure error
}

// New checks config and returns a connection that will serve endpoints. Nothing is dialled before Run.
func New(config Config, log *slog.Logger, endpoints ...Endpoint) (*Conn, error) {
	u, err := parseURL(config.TransportURL)
	if err != nil {
		return nil, fmt.Errorf("transport_url: %w", err)
	}
	if config.TLS.Enabled {
		if _, err := config.TLS.clientConfig(""); err != nil {
			return nil, err
		}
	}
	config.Exchange = cmp.Or(config.Exchange, defaultExchange)
	config.HeartbeatTimeout = cmp.Or(config.HeartbeatTimeout, defaultHeartbeat)
	config.MaxMessageSize = cmp.Or(config.MaxMessageSize, defaultMaxMessageSize)
	config.Prefetch = cmp.Or(config.Prefetch, defaultPrefetch)
	if config.Dial == nil {
		config.Dial = new(net.Dialer).DialContext
	}
	return &Conn{
		config:    config,
		url:       u,
		log:       log,
		endpoints: endpoints,
		ownQueues: map[string]string{},
		connected: make(chan struct{}, 1),
		failure:   ErrDisconnected,
	}, nil
}

// Location names the brokers without credentials.
func (c *Conn) Location() string { return c.url.location() }

// Connected receives a value each time a connection has been made and every endpoint listens. Whatever was sent
// before that may have been missed. It is meant for one reader.
func (c *Conn) Connected() <-chan struct{} { return c.connected }

// Err returns nil while connected, and otherwise an ErrDisconnected that says why.
func (c *Conn) Err() error {
	_, err := c.current()
	return err
}

func (c *Conn) current() (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session, c.failure
}

func (c *Conn) setSession(s *session, failure error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session, c.failure = s, failure
	if connected := c.config.Observer.Connected; connected != nil {
		connected(s != nil)
	}
}

// reconnectWindow is the time over which the clients of a failed broker come back, to it or to the next one. They have
// all lost it in the same instant, and each declares dozens of queues.
const reconnectWindow = 4 * time.Second

// Run keeps the connection up until ctx ends, and then removes this client's own queues.
func (c *Conn) Run(ctx context.Context) {
	retry := backoff.Backoff{Min: time.Second, Max: 15 * time.Second}
	// Starting anywhere spreads a cloud's agents over the brokers.
	next := rand.N(len(c.url.brokers))
	for {
		for range c.url.brokers {
			b := c.url.brokers[next]
			next = (next + 1) % len(c.url.brokers)
			uptime, err := c.runSession(ctx, b)
			c.setSession(nil, fmt.Errorf("%w: %s: %w", ErrDisconnected, b.address(), err))
			if ctx.Err() != nil {
				return
			}
			c.log.Warn("no connection to the broker; retrying", "broker", b.address(), "error", err)
			if uptime > retry.Max {
				retry.Reset()
			}
			if uptime > 0 && !backoff.Sleep(ctx, rand.N(reconnectWindow)) {
				return
			}
		}
		if !retry.Wait(ctx) {
			return
		}
	}
}

// runSession returns how long the connection was of use, and why it ended.
func (c *Conn) runSession(ctx context.Context, b broker) (time.Duration, error) {
	s, err := c.dial(ctx, b)
	if err != nil {
		return 0, err
	}
	defer func() { s.close(ctx.Err() != nil) }()
	if err := s.listen(); err != nil {
		return 0, err
	}
	c.log.Info("connected to the broker", "broker", b.address())
	c.setSession(s, nil)
	select {
	case c.connected <- struct{}{}:
	default:
	}
	since := time.Now()
	<-s.ctx.Done()
	return time.Since(since), context.Cause(s.ctx)
}
