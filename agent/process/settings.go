// Package process gives an agent what it needs as a process: its settings, its log, its capabilities and systemd.
package process

import (
	"errors"
	"fmt"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
	"shunt/agent/source/topology"
)

// StockProgram is the program whose place each agent takes. Default files, logs and queues are named after it.
var StockProgram = map[admin.Agent]string{
	admin.L2: "neutron-openvswitch-agent", admin.L3: "neutron-l3-agent", admin.DHCP: "neutron-dhcp-agent", admin.Metadata: "neutron-metadata-agent",
	admin.Metering: "neutron-metering-agent",
}

// Inputs are what an agent is started with.
type Inputs struct {
	Agent  admin.Agent
	Config *config.Config
	// TopologyPath is empty if a server drives the agent.
	TopologyPath string
}

// Settings are all that an agent reads at its start.
type Settings struct {
	Inputs
	Host, RunDir string
	FastPath     model.FastPathSettings
	Monitoring   config.Monitoring
	// Only the agent's own is set of these five. Switch is the L2 agent's, and Router the L3 agent's.
	Switch   model.SwitchSettings
	Router   model.RouterSettings
	DHCP     model.DHCPSettings
	Metadata model.MetadataAgentSettings
	Metering model.MeteringSettings
	// Notifications are the metering agent's. NotificationBroker is set if Topology is nil.
	Notifications      model.NotificationSettings
	NotificationBroker oslo.Config
	// Server is set if Topology is nil.
	Topology *topology.File
	Server   rpc.Settings
}

// Logging returns where the agent logs.
func (in Inputs) Logging() (config.Logging, error) { return in.Config.Logging(StockProgram[in.Agent]) }

// FollowTopology reads the topology, and gives the agent the defaults that suit it. Without one it returns nil.
func (in Inputs) FollowTopology() (*topology.File, error) {
	if in.TopologyPath == "" {
		return nil, nil
	}
	if in.Agent == admin.DHCP || in.Agent == admin.Metadata {
		return nil, fmt.Errorf("%s needs a server, and follows no topology file", in.Agent)
	}
	host, err := in.Config.Host()
	if err != nil {
		return nil, err
	}
	file, err := topology.LoadFor(in.TopologyPath, host)
	if err == nil && in.Agent == admin.L2 {
		in.Config.FollowTopology(config.Topology(file.Needs(host)))
	}
	if in.Agent == admin.Metering {
		in.Config.MeterByDefault()
	}
	return file, err
}

// Read returns the agent's settings. Each line of its error is one thing that is wrong with them.
func (in Inputs) Read() (_ *Settings, err error) {
	s := &Settings{Inputs: in}
	if s.Host, err = in.Config.Host(); err != nil {
		return nil, err
	}
	if s.Topology, err = in.FollowTopology(); err != nil {
		return nil, err
	}
	var errRunDir, errFastPath, errServer error
	s.RunDir, errRunDir = in.Config.RunDir()
	s.FastPath, errFastPath = in.Config.FastPath()
	if s.Topology == nil {
		var options config.RPC
		options, errServer = in.Config.RPC()
		s.Server = serverSettings(options)
	}
	readOwn := map[admin.Agent]func() error{
		admin.L2: s.readSwitch, admin.L3: s.readRouter, admin.DHCP: s.readDHCP, admin.Metadata: s.readMetadata, admin.Metering: s.readMetering,
	}[in.Agent]
	return s, errors.Join(errRunDir, errFastPath, readOwn(), errServer)
}

func (s *Settings) readSwitch() error {
	var err, errMonitoring error
	s.Monitoring, errMonitoring = s.Config.SwitchMonitoring()
	s.Switch, err = s.Config.Switch()
	if err == nil && s.Topology != nil {
		err = s.Topology.Fits(s.Switch)
	} else if err == nil {
		s.Server.ResourceProviders, err = s.Config.ResourceProviders(s.Switch)
	}
	return errors.Join(err, errMonitoring)
}

func (s *Settings) readRouter() error {
	var err, errMonitoring error
	s.Monitoring, errMonitoring = s.Config.RouterMonitoring()
	s.Router, err = s.Config.Router()
	if err == nil && s.Topology != nil {
		// A file may come to have proxies and logs at any reload.
		s.Router.Extensions.NDPProxy = true
		s.Router.NetworkLog, err = s.Config.NetworkLog()
	}
	return errors.Join(err, errMonitoring)
}

func (s *Settings) readDHCP() error {
	var err, errMonitoring error
	s.Monitoring, errMonitoring = s.Config.DHCPMonitoring()
	s.DHCP, err = s.Config.DHCP()
	return errors.Join(err, errMonitoring)
}

func (s *Settings) readMetadata() error {
	var err, errMonitoring error
	s.Monitoring, errMonitoring = s.Config.MetadataMonitoring()
	s.Metadata, err = s.Config.MetadataAgent()
	return errors.Join(err, errMonitoring)
}

func (s *Settings) readMetering() error {
	var err, errMonitoring, errNotifications error
	s.Monitoring, errMonitoring = s.Config.MeteringMonitoring()
	s.Metering, err = s.Config.Metering()
	s.Notifications = model.NotificationSettings{Drivers: []model.NotificationDriver{model.NotifyLog}}
	// Without a server's broker, the notifications' would only repeat that error.
	if s.Server.Broker.TransportURL != "" {
		var broker config.RPC
		s.Notifications, broker, errNotifications = s.Config.Notifications()
		s.NotificationBroker = serverSettings(broker).Broker
	}
	return errors.Join(err, errMonitoring, errNotifications)
}

func serverSettings(options config.RPC) rpc.Settings {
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
		},
		ResponseTimeout:    options.ResponseTimeout,
		MaxResponseTimeout: options.MaxResponseTimeout,
		ReportInterval:     options.ReportInterval,
		LogHeartbeats:      options.LogHeartbeats,
		AvailabilityZone:   options.AvailabilityZone,
		VhostUserSocketDir: options.VhostUserSocketDir,
	}
}
