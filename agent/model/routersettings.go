package model

import (
	"net/netip"
	"time"
)

// RouterSettings is the part of the configuration that shapes the L3 agent's routers.
type RouterSettings struct {
	Host string
	// Mode is for the source, which derives from it what of a distributed router belongs here.
	Mode AgentMode
	// StateDir is state_path. It holds what has been allocated to distributed routers.
	StateDir string
	OVS      OVSSettings
	// InterfaceDriver is interface_driver as it was written. Heartbeats repeat it.
	InterfaceDriver string
	// UseVeth plugs routers through veth pairs instead of OVS internal ports.
	UseVeth bool
	// InternalOnlyRouters is handle_internal_only_routers: whether routers without a gateway are built.
	InternalOnlyRouters bool
	Extensions          RouterExtensions
	// IPv6Gateway is the next hop of the IPv6 default route where the external network names none.
	IPv6Gateway netip.Addr
	// ExternalMark marks packets that came in through the gateway.
	ExternalMark uint16
	// RandomFully has SNAT pick source ports at random.
	RandomFully bool
	// CleanupOnShutdown removes every router when the agent is stopped.
	CleanupOnShutdown bool
	// SyncInterval is the time between checks of the routers against what the agent last heard of them.
	SyncInterval time.Duration
	// NetworkLog is nil unless an extension logs, or the source is a topology.
	NetworkLog *NetworkLogSettings

	Metadata       MetadataSettings
	Advertisements AdvertisementSettings
	Daemons        DaemonSettings
	HA             HASettings
	VPN            VPNSettings
}

// AgentMode is agent_mode.
type AgentMode string

// The modes. Each builds routers that are not distributed too.
const (
	// ModeLegacy builds no distributed router.
	ModeLegacy AgentMode = "legacy"
	// ModeDVR routes for the node's own ports, and serves their floating IPs.
	ModeDVR AgentMode = "dvr"
	// ModeDVRSNAT may also host the SNAT namespaces of distributed routers.
	ModeDVRSNAT AgentMode = "dvr_snat"
	// ModeDVRNoExternal reaches no external network, and leaves floating IPs to the SNAT namespaces.
	ModeDVRNoExternal AgentMode = "dvr_no_external"
)

// RouterExtensions says which extensions are on. A source leaves out of its routers what belongs to the others.
type RouterExtensions struct {
	VPN                                              bool
	PortForwarding, FloatingIPQoS, GatewayQoS        bool
	ConntrackHelpers, NDPProxy, SNATLog, FirewallLog bool
	// Firewall is fwaas_v2.
	Firewall bool
}

// Logs reports whether an extension of the logging API is on.
func (e RouterExtensions) Logs() bool { return e.SNATLog || e.FirewallLog }

// Names returns the extensions that are on, as [agent] extensions spells them.
func (e RouterExtensions) Names() []string {
	names := []string{}
	if e.PortForwarding {
		names = append(names, "port_forwarding")
	}
	if e.FloatingIPQoS {
		names = append(names, "fip_qos")
	}
	if e.GatewayQoS {
		names = append(names, "gateway_ip_qos")
	}
	if e.Firewall {
		names = append(names, "fwaas_v2")
	}
	if e.VPN {
		names = append(names, "vpnaas")
	}
	if e.ConntrackHelpers {
		names = append(names, "conntrack_helper")
	}
	if e.NDPProxy {
		names = append(names, "ndp_proxy")
	}
	if e.SNATLog {
		names = append(names, "snat_log")
	}
	if e.FirewallLog {
		names = append(names, "fwaas_v2_log")
	}
	return names
}

// The addresses at which guests ask for their metadata.
var (
	MetadataIPv4 = netip.MustParseAddr("169.254.169.254")
	MetadataIPv6 = netip.MustParseAddr("fe80::a9fe:a9fe")
)

// MetadataSettings shapes each router's metadata proxy.
type MetadataSettings struct {
	Enabled bool
	Port    uint16
	// Mark marks the requests that may reach Port.
	Mark uint16
	// Socket is where the metadata agent listens.
	Socket string
	// User and Group are names, never numbers.
	User, Group string
	ConfigDir   string
	Timeouts    ProxyTimeouts
	// RateLimit is nil for none.
	RateLimit *ProxyRateLimit
}

// ProxyTimeouts are haproxy's, in whole seconds.
type ProxyTimeouts struct {
	Request, Connect, Client, Server, KeepAlive time.Duration
}

// ProxyRateLimit bounds the requests from each address, in two windows.
type ProxyRateLimit struct {
	Family      Family
	Base, Burst RequestWindow
}

// RequestWindow allows a number of requests in any time of its length, which is in whole seconds.
type RequestWindow struct {
	Length   time.Duration
	Requests int
}

// AdvertisementSettings shapes each router's radvd.
type AdvertisementSettings struct {
	ConfigDir                string
	MinInterval, MaxInterval time.Duration
	// User is empty for root.
	User string
}

// DaemonSettings says how the daemons of routers are supervised.
type DaemonSettings struct {
	PIDDir string
	// KillScripts may hold a script SERVICE-kill, which then delivers that daemon's signals.
	KillScripts string
	// CheckInterval is zero if daemons are not watched.
	CheckInterval time.Duration
	// ExitOnDeath stops the agent when a daemon has died, instead of starting the daemon again.
	ExitOnDeath bool
}
