package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
)

// Health is what an agent says of itself to a probe. Neither method waits for the agent's loop.
type Health interface {
	// Alive fails if only a restart can help.
	Alive() error
	// Ready fails while the agent would not apply a change.
	Ready() error
}

// Anyone who can reach the port may connect, and must not be able to use up the agent's files or processor.
const (
	maxConnections = 64
	maxScrapes     = 4
	idleTimeout    = 2 * time.Minute
)

// MetricsHandler answers /metrics, /healthz and /readyz.
func MetricsHandler(agent Agent, version string, health Health, metrics ...prometheus.Collector) http.Handler {
	own := newMetricSet()
	own.add.NewGauge(prometheus.GaugeOpts{
		Name: "shunt_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version},
	}).Set(1)
	own.add.NewGaugeFunc(prometheus.GaugeOpts{Name: "shunt_alive", Help: "1 while `/healthz` succeeds."},
		func() float64 { return oneIf(health.Alive() == nil) })
	own.add.NewGaugeFunc(prometheus.GaugeOpts{Name: "shunt_ready", Help: "1 while `/readyz` succeeds."},
		func() float64 { return oneIf(health.Ready() == nil) })

	registry := prometheus.NewRegistry()
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"agent": agent.Short()}, registry)
	labelled.MustRegister(own, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	labelled.MustRegister(metrics...)

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	mux.Handle("GET /healthz", probe(health.Alive))
	mux.Handle("GET /readyz", probe(health.Ready))
	return mux
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

// ServeMetrics serves handler until ctx ends, and then closes the listener.
func ServeMetrics(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ReadTimeout: requestTimeout, WriteTimeout: 2 * requestTimeout, IdleTimeout: idleTimeout,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
