package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// CallFailure says why a call to neutron-server failed. It is empty for one that did not.
type CallFailure string

// The ways in which a call fails.
const (
	CallTimedOut     CallFailure = "timeout"
	CallDisconnected CallFailure = "disconnected"
	CallUnserved     CallFailure = "no_server"
	CallRaised       CallFailure = "exception"
	CallInvalid      CallFailure = "other"
)

var callFailures = []CallFailure{CallTimedOut, CallDisconnected, CallUnserved, CallRaised, CallInvalid}

// Refusal says why a message from the broker could not be used.
type Refusal string

// The reasons for a refusal.
const (
	MessageMalformed Refusal = "malformed"
	MessageUnknown   Refusal = "unknown"
	MessageTooLarge  Refusal = "too_large"
)

// RPCMetrics is the Collector of the metrics of an agent's link to neutron-server.
type RPCMetrics struct {
	metricSet
	broker   prometheus.Gauge
	duration *prometheus.HistogramVec
	failures *prometheus.CounterVec
	refusals *prometheus.CounterVec
}

// NewRPCMetrics returns the metrics of a link that is not connected yet.
func NewRPCMetrics() *RPCMetrics {
	s := newMetricSet()
	m := &RPCMetrics{
		metricSet: s,
		broker:    s.gauge("shunt_broker_connected", "1 while the agent is connected to RabbitMQ."),
		duration: s.add.NewHistogramVec(prometheus.HistogramOpts{
			Name: "shunt_rpc_duration_seconds", Help: "Time until a call to neutron-server was answered or timed out.",
			Buckets: durationBuckets,
		}, []string{"method"}),
		failures: s.add.NewCounterVec(prometheus.CounterOpts{
			Name: "shunt_rpc_failures_total", Help: "Calls to neutron-server that failed.",
		}, []string{"method", "reason"}),
		refusals: s.add.NewCounterVec(prometheus.CounterOpts{
			Name: "shunt_rpc_bad_messages_total", Help: "Messages from the broker that the agent could not use in full.",
		}, []string{"reason"}),
	}
	for _, reason := range []Refusal{MessageMalformed, MessageUnknown, MessageTooLarge} {
		m.refusals.WithLabelValues(string(reason))
	}
	return m
}

// SetConnected records whether the broker is within reach.
func (m *RPCMetrics) SetConnected(connected bool) { m.broker.Set(oneIf(connected)) }

// Refused records a message that could not be used.
func (m *RPCMetrics) Refused(reason Refusal) { m.refusals.WithLabelValues(string(reason)).Inc() }

// Called records a call that the agent has made.
func (m *RPCMetrics) Called(method string, took time.Duration, failure CallFailure) {
	// A call that reaches no server fails at once, and would make an outage look like a fast server.
	if failure != CallDisconnected && failure != CallUnserved {
		m.duration.WithLabelValues(method).Observe(took.Seconds())
	}
	// Each reason starts at zero, because rate() does not see the step that creates a series.
	for _, reason := range callFailures {
		m.failures.WithLabelValues(method, string(reason)).Add(oneIf(reason == failure))
	}
}
