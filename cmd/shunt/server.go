package main

import (
	"shunt/agent/neutron"
	"shunt/agent/oslo"
)

// serverSettings returns what an agent needs to reach neutron-server.
func (p *process) serverSettings() (neutron.Settings, error) {
	rpc, err := p.config.RPC()
	return neutron.Settings{
		Broker: oslo.Config{
			TransportURL:     string(rpc.TransportURL),
			Exchange:         rpc.Exchange,
			ServerTopic:      "q-plugin",
			HeartbeatTimeout: rpc.HeartbeatTimeout,
			Prefetch:         rpc.Prefetch,
			CertificateLogin: rpc.CertificateLogin,
			Queues:           oslo.Queues(rpc.Queues),
			TLS:              oslo.TLS(rpc.TLS),
			Observer:         p.observeBroker(),
		},
		ResponseTimeout:    rpc.ResponseTimeout,
		MaxResponseTimeout: rpc.MaxResponseTimeout,
		ReportInterval:     rpc.ReportInterval,
		LogHeartbeats:      rpc.LogHeartbeats,
		AvailabilityZone:   rpc.AvailabilityZone,
		VhostUserSocketDir: rpc.VhostUserSocketDir,
	}, err
}
