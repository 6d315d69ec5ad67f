// Package metadata is the metadata agent: it takes guests' requests from the proxies of routers and networks, finds the
// instance that has sent each, and passes it on to Nova with that instance's signed ID.
package metadata

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/linux/files"
	"shunt/agent/model"
)

// Source knows whose each address is.
type Source interface {
	// Run lasts until ctx ends.
	Run(ctx context.Context) error
	// Instance returns the zero value unless exactly one port has the guest's address. It is called from several
	// goroutines at once.
	Instance(context.Context, model.Guest) (model.Instance, error)
	Status() model.SourceStatus
}

// Config is what an Agent is made from.
type Config struct {
	Settings model.MetadataAgentSettings
	// Warnings are repeated in status.
	Warnings []string
	Log      *slog.Logger
}

// Agent is the metadata agent.
type Agent struct {
	config  Config
	source  Source
	nova    *Nova
	metrics *admin.MetadataMetrics
	guests  turns[model.Guest]
	proxies turns[model.MetadataProxy]

	listening atomic.Bool

	mu       sync.Mutex
	requests map[admin.RequestOutcome]uint64
	// novaErr is why the last request to Nova failed, if it did.
	novaErr error
	// warned has when each outcome was last logged as a warning.
	warned map[admin.RequestOutcome]time.Time
}

// New reads the certificates, and opens nothing.
func New(config Config, source Source) (*Agent, error) {
	a := &Agent{
		config: config, source: source, requests: map[admin.RequestOutcome]uint64{}, warned: map[admin.RequestOutcome]time.Time{},
		guests: turns[model.Guest]{active: maxActive, waiting: maxWaiting}, proxies: turns[model.MetadataProxy]{active: maxLookUps, waiting: maxWaitingLookUps},
	}
	for _, outcome := range admin.RequestOutcomes {
		a.requests[outcome] = 0
	}
	a.metrics = admin.NewMetadataMetrics(a.Status)
	var err error
	a.nova, err = NewNova(config.Settings.Nova)
	return a, err
}

// stopPatience is how long the requests that are under way get when the agent is stopped.
const stopPatience = 5 * time.Second

// Run serves the socket until ctx ends.
func (a *Agent) Run(ctx context.Context) error {
	listener, err := listen(a.config.Settings.Socket, os.FileMode(a.config.Settings.SocketMode))
	if err != nil {
		return fmt.Errorf("open metadata_proxy_socket: %w", err)
	}
	a.listening.Store(true)
	server := &http.Server{
		Handler: a, MaxHeaderBytes: maxHeaders, ReadTimeout: readTimeout, WriteTimeout: readTimeout + lookUpTimeout + novaTimeout,
		ErrorLog: slog.NewLogLogger(a.config.Log.Handler(), slog.LevelWarn),
	}
	// The proxy vouches only for the first request of a connection. A second could be a guest's, hidden in a body.
	server.SetKeepAlivesEnabled(false)
	// The source outlasts the last request.
	sourceCtx, stopSource := context.WithCancel(context.WithoutCancel(ctx))
	defer stopSource()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.source.Run(sourceCtx) })
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return fmt.Errorf("serve metadata_proxy_socket: %w", err)
		}
		return nil
	})
	<-ctx.Done()
	patience, cancel := context.WithTimeout(sourceCtx, stopPatience)
	defer cancel()
	if server.Shutdown(patience) != nil {
		_ = server.Close() // Only the listener could fail to close, and Shutdown has closed it.
	}
	stopSource()
	return group.Wait()
}

// listen replaces a socket that another agent has left.
func listen(path string, mode os.FileMode) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	if err := files.Remove(path); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	// By the time that this agent ends, the name may be its successor's.
	listener.SetUnlinkOnClose(false)
	if err := os.Chmod(path, mode); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// Alive returns nil: the agent has no loop that could be stuck.
func (*Agent) Alive() error { return nil }

// Ready returns nil while the source can be asked.
func (a *Agent) Ready() error { return a.source.Status().Err() }

// Metrics returns the agent's metrics, to be registered once.
func (a *Agent) Metrics() *admin.MetadataMetrics { return a.metrics }

// Status may be called from any goroutine.
func (a *Agent) Status() admin.MetadataStatus {
	status := admin.MetadataStatus{Socket: a.config.Settings.Socket, Nova: a.nova.String()}
	status.Host, status.Source, status.Warnings = a.config.Settings.Host, a.source.Status(), a.config.Warnings
	status.Sync.InSync = a.listening.Load()
	status.Sync.Await(!status.Sync.InSync, "its socket to be opened")
	a.mu.Lock()
	defer a.mu.Unlock()
	status.Requests = maps.Clone(a.requests)
	if a.novaErr != nil {
		status.Warnings = append(slices.Clone(status.Warnings), "the last request to Nova failed: "+a.novaErr.Error())
	}
	return status
}

// warningInterval keeps a guest from filling the log.
const warningInterval = 10 * time.Second

func (a *Agent) record(guest model.Guest, outcome admin.RequestOutcome, err error) {
	level := slog.LevelDebug
	a.mu.Lock()
	a.requests[outcome]++
	if outcome == admin.RequestAnswered || outcome == admin.RequestNovaFailed {
		a.novaErr = err
	}
	if err != nil && time.Since(a.warned[outcome]) > warningInterval {
		level, a.warned[outcome] = slog.LevelWarn, time.Now()
	}
	a.mu.Unlock()
	a.config.Log.Log(context.Background(), level, "a request for metadata", "outcome", outcome, "address", guest.Address,
		"network", guest.Proxy.Network, "router", guest.Proxy.Router, "error", err)
}
