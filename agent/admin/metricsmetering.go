package admin

import (
	"github.com/prometheus/client_golang/prometheus"

	"shunt/agent/model"
)

var (
	meteredLabels = gaugeReading("shunt_metering_labels", "Metering labels on the node's routers, once for each router.")
	unreported    = gaugeReading("shunt_metering_unreported", "Reports of traffic that wait to be delivered.")
)

// MeteringMetrics is the Collector of the metering agent's metrics.
type MeteringMetrics struct {
	loopMetrics
	packets, bytes, reports prometheus.Counter
}

// NewMeteringMetrics returns metrics that call status at each scrape.
func NewMeteringMetrics(status func() MeteringStatus) *MeteringMetrics {
	m := &MeteringMetrics{loopMetrics: newLoopMetrics()}
	counter := func(name, help string) prometheus.Counter {
		return m.add.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m.packets = counter("shunt_metering_packets_total", "Packets that metering labels have counted, once for each label.")
	m.bytes = counter("shunt_metering_bytes_total", "Bytes of those packets.")
	m.reports = counter("shunt_metering_reports_total", "Reports of traffic that have been delivered.")
	m.registry.MustRegister(&reader{[]reading{sourceConnected, inSync, meteredLabels, unreported}, func(s scrape) {
		now := status()
		s.putStatus(now.Status)
		s.put(meteredLabels, float64(len(now.Labels)))
		s.put(unreported, float64(now.Unreported))
	}})
	return m
}

// Counted records what a label has gained.
func (m *MeteringMetrics) Counted(traffic model.Traffic) {
	m.packets.Add(float64(traffic.Packets))
	m.bytes.Add(float64(traffic.Bytes))
}

// Reported records reports that have been delivered.
func (m *MeteringMetrics) Reported(n int) { m.reports.Add(float64(n)) }
