package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/singleflight"
)

// The names and labels of metrics are a public interface, and docs/reference/metrics.md lists them. A label's values
// come from a fixed set in the code, never from the cloud, so that a full node has as many series as an empty one. The
// one exception is the port of shunt_port_drops_total.

// durationBuckets reach from a pass that writes one flow to the default time-out of a call.
var durationBuckets = []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60}

// metricSet is a Collector of metrics that are made through it.
type metricSet struct {
	prometheus.Collector
	registry *prometheus.Registry
	add      promauto.Factory
}

func newMetricSet() metricSet {
	registry := prometheus.NewRegistry()
	return metricSet{registry, registry, promauto.With(registry)}
}

func (s metricSet) gauge(name, help string) prometheus.Gauge {
	return s.add.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
}

func (s metricSet) histogram(name, help string) prometheus.Histogram {
	return s.add.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: durationBuckets})
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// loopMetrics is what the agents' loops record. Its methods are safe for concurrent use.
type loopMetrics struct {
	metricSet
	duration prometheus.Histogram
	errors   prometheus.Counter
	queue    prometheus.Gauge
}

func newLoopMetrics() loopMetrics {
	s := newMetricSet()
	return loopMetrics{
		metricSet: s,
		duration: s.histogram("shunt_reconcile_duration_seconds",
			"Time of one pass over the bridges that had work, or of applying or checking one router or network."),
		errors: s.add.NewCounter(prometheus.CounterOpts{
			Name: "shunt_reconcile_errors_total", Help: "Reconcile passes that left something to be tried again.",
		}),
		queue: s.gauge("shunt_queue_depth", "Ports, routers or networks whose latest change is not in force yet."),
	}
}

// Reconciled records one pass over the bridges, or over one router or network.
func (m loopMetrics) Reconciled(took time.Duration, failed bool) {
	m.duration.Observe(took.Seconds())
	m.errors.Add(oneIf(failed))
}

// SetQueueDepth records how many ports, routers or networks are behind their source.
func (m loopMetrics) SetQueueDepth(n int) { m.queue.Set(float64(n)) }

// A reading describes a metric whose value is taken at each scrape, from the status or from the kernel.
type reading struct {
	*prometheus.Desc
	kind prometheus.ValueType
}

func gaugeReading(name, help string, labels ...string) reading {
	return reading{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue}
}

func counterReading(name, help string, labels ...string) reading {
	return reading{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue}
}

// scrape takes the readings of one scrape.
type scrape chan<- prometheus.Metric

func (s scrape) put(r reading, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(r.Desc, r.kind, value, labels...)
}

// reader is a Collector of readings.
type reader struct {
	readings []reading
	read     func(scrape)
}

func (r *reader) Describe(out chan<- *prometheus.Desc) {
	for _, reading := range r.readings {
		out <- reading.Desc
	}
}

func (r *reader) Collect(out chan<- prometheus.Metric) { r.read(out) }

// readPatience is well within Prometheus's default time-out of 10 s.
const readPatience = 4 * time.Second

// patiently wraps a read that may hang with the agent's loop. The scrape then goes on without it, and can still say
// that the loop is stuck. Scrapes that overlap share one read.
func patiently[T any](read func() T) func() (T, bool) {
	var flight singleflight.Group
	return func() (value T, ok bool) {
		select {
		case result := <-flight.DoChan("", func() (any, error) { return read(), nil }):
			return result.Val.(T), true
		case <-time.After(readPatience):
			return value, false
		}
	}
}

var (
	sourceConnected = gaugeReading("shunt_source_connected",
		"1 while neutron-server answers heartbeats, or a topology file is in force.")
	inSync = gaugeReading("shunt_in_sync", "1 while all that the source has said is in force.")
)

func (s scrape) putStatus(status Status) {
	s.put(sourceConnected, oneIf(status.Source.Connected))
	s.put(inSync, oneIf(status.Sync.InSync))
}
