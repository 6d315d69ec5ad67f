package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"shunt/agent/admin"
	"shunt/agent/oslo"
)

// metricsPort is where an agent serves its metrics and health. The node's network matters more than they do, so no
// failure here stops the agent.
type metricsPort struct {
	// listener is nil if the port is switched off or could not be opened.
	listener net.Listener
	// warnings has the reason for the latter, for status.
	warnings []string
}

func (p *agentProcess) openMetricsPort() metricsPort {
	address := p.Monitoring.Address
	if !address.IsValid() {
		return metricsPort{}
	}
	network := "tcp"
	if address.Addr().Is4() {
		network = "tcp4" // Or 0.0.0.0 would open the port to IPv6 too.
	}
	listener, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(address))
	if err != nil {
		warning := fmt.Sprintf("metrics, /healthz and /readyz are not served: %v; "+
			"free the port, or change [shunt] %s_metrics_address, and restart the agent", err, p.Agent.Short())
		p.log.Warn(warning)
		return metricsPort{warnings: []string{warning}}
	}
	return metricsPort{listener: listener}
}

// serveMetrics returns when ctx ends, or at once if the port is not open.
func (p *agentProcess) serveMetrics(ctx context.Context, port metricsPort, health admin.Health, own prometheus.Collector) {
	if port.listener == nil {
		return
	}
	metrics := []prometheus.Collector{own}
	if p.rpcMetrics != nil {
		metrics = append(metrics, p.rpcMetrics)
	}
	if err := admin.ServeMetrics(ctx, port.listener, admin.MetricsHandler(p.Agent, version(), health, metrics...)); err != nil {
		p.log.Error("metrics, /healthz and /readyz are no longer served", "error", err)
	}
}

// observeBroker returns the hooks that feed the metrics of the link to neutron-server.
func (p *agentProcess) observeBroker() oslo.Observer {
	metrics := admin.NewRPCMetrics()
	p.rpcMetrics = metrics
	return oslo.Observer{
		Connected: metrics.SetConnected,
		Called: func(method string, took time.Duration, err error) {
			if !errors.Is(err, context.Canceled) {
				metrics.Called(method, took, callFailure(err))
			}
		},
		Refused: func(err error) { metrics.Refused(refusal(err)) },
	}
}

func refusal(err error) admin.Refusal {
	switch {
	case errors.Is(err, oslo.ErrTooLarge):
		return admin.MessageTooLarge
	case errors.As(err, new(*oslo.RemoteError)):
		return admin.MessageUnknown
	}
	return admin.MessageMalformed
}

func callFailure(err error) admin.CallFailure {
	switch {
	case err == nil:
		return ""
	case errors.Is(err, context.DeadlineExceeded):
		return admin.CallTimedOut
	case errors.Is(err, oslo.ErrDisconnected):
		return admin.CallDisconnected
	case errors.Is(err, oslo.ErrNoServer):
		return admin.CallUnserved
	case errors.As(err, new(*oslo.RemoteError)):
		return admin.CallRaised
	}
	return admin.CallInvalid
}
