package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var metadataRequests = counterReading("shunt_metadata_requests_total", "Requests for metadata, by what became of them.", "outcome")

// MetadataMetrics is the Collector of the metadata agent's metrics.
type MetadataMetrics struct {
	metricSet
	duration prometheus.Histogram
}

// NewMetadataMetrics returns metrics that call status at each scrape.
func NewMetadataMetrics(status func() MetadataStatus) *MetadataMetrics {
	m := &MetadataMetrics{metricSet: newMetricSet()}
	m.duration = m.histogram("shunt_metadata_request_duration_seconds", "Time from a request for metadata to the end of its answer.")
	m.registry.MustRegister(&reader{[]reading{sourceConnected, inSync, metadataRequests}, func(s scrape) {
		now := status()
		s.putStatus(now.Status)
		for _, outcome := range RequestOutcomes {
			s.put(metadataRequests, float64(now.Requests[outcome]), string(outcome))
		}
	}})
	return m
}

// Served records how long one request took. It is safe for concurrent use.
func (m *MetadataMetrics) Served(took time.Duration) { m.duration.Observe(took.Seconds()) }
