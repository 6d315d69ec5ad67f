package main

import (
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// serverSettings returns what an agent needs to reach neutron-server.
func (p *process) serverSettings() (rpc.Settings, error) {
	options, err := p.config.RPC()
	return rpc.Settings{
		Broker: oslo.Config{
			TransportURL:     string(options.TransportURL),
			Exchange:         options.Exchange,
			ServerTopic:      "q-plugin",
			HeartbeatTimeout: options.HeartbeatTimeout,
			Prefetch:         options.Prefetch,
			CertificateLogin: options.CertificateLogin,
			Queues:           oslo.Queues(options.Queues),
			TLS:              oslo.TLS(options.TLS),
			Observer:         p.observeBroker(),
		},
		ResponseTimeout:    options.ResponseTimeout,
		MaxResponseTimeout: options.MaxResponseTimeout,
		ReportInterval:     options.ReportInterval,
		LogHeartbeats:      options.LogHeartbeats,
		AvailabilityZone:   options.AvailabilityZone,
		VhostUserSocketDir: options.VhostUserSocketDir,
	}, err
}
