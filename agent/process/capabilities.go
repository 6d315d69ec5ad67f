package process

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// A capability is a privilege that an agent needs. Without it the kernel would only say "operation not permitted",
// and perhaps not before the first router is built.
type capability struct {
	name, purpose string
	// grantedBy has a bit for each capability that will do.
	grantedBy uint64
}

var (
	agentCapabilities = map[admin.Agent][]capability{
		admin.L2: {
			{"CAP_DAC_OVERRIDE", "to open the sockets of Open vSwitch", 1 << unix.CAP_DAC_OVERRIDE},
		},
		admin.L3: {
			{"CAP_DAC_OVERRIDE", "to write in /run/netns", 1 << unix.CAP_DAC_OVERRIDE},
			{"CAP_SYS_ADMIN", "to create and enter namespaces", 1 << unix.CAP_SYS_ADMIN},
			{"CAP_NET_ADMIN", "to set up devices, routes and iptables", 1 << unix.CAP_NET_ADMIN},
			{"CAP_NET_RAW", "to announce addresses", 1 << unix.CAP_NET_RAW},
			{"CAP_SETUID", "to start routers' daemons", 1 << unix.CAP_SETUID},
			{"CAP_SETGID", "to start routers' daemons", 1 << unix.CAP_SETGID},
			{"CAP_KILL", "to stop routers' daemons", 1 << unix.CAP_KILL},
		},
		admin.Metering: {
			{"CAP_DAC_OVERRIDE", "to take the lock of iptables, and to open the fast path's counters", 1 << unix.CAP_DAC_OVERRIDE},
			{"CAP_SYS_ADMIN", "to enter namespaces", 1 << unix.CAP_SYS_ADMIN},
			{"CAP_NET_ADMIN", "to write and read iptables rules", 1 << unix.CAP_NET_ADMIN},
			{"CAP_NET_RAW", "to run iptables", 1 << unix.CAP_NET_RAW},
		},
		admin.DHCP: {
			{"CAP_DAC_OVERRIDE", "to write in /run/netns", 1 << unix.CAP_DAC_OVERRIDE},
			{"CAP_SYS_ADMIN", "to create and enter namespaces", 1 << unix.CAP_SYS_ADMIN},
			{"CAP_NET_ADMIN", "to set up devices, routes and iptables", 1 << unix.CAP_NET_ADMIN},
			{"CAP_NET_RAW", "for dnsmasq, and to release leases", 1 << unix.CAP_NET_RAW},
			{"CAP_NET_BIND_SERVICE", "for the ports of DHCP, DNS and HTTP", 1 << unix.CAP_NET_BIND_SERVICE},
			{"CAP_SETUID", "to start dnsmasq and haproxy", 1 << unix.CAP_SETUID},
			{"CAP_SETGID", "to start dnsmasq and haproxy", 1 << unix.CAP_SETGID},
			{"CAP_KILL", "to reload and stop them", 1 << unix.CAP_KILL},
		},
	}
	hybridCapabilities = []capability{
		{"CAP_NET_ADMIN", "to write iptables rules and ipsets", 1 << unix.CAP_NET_ADMIN},
		{"CAP_NET_RAW", "to run iptables", 1 << unix.CAP_NET_RAW},
	}
	metadataPathCapabilities = []capability{
		{"CAP_NET_ADMIN", "to give the metadata proxy its address", 1 << unix.CAP_NET_ADMIN},
		{"CAP_NET_BIND_SERVICE", "for the metadata proxy's port", 1 << unix.CAP_NET_BIND_SERVICE},
		{"CAP_SETUID", "to start the metadata proxy", 1 << unix.CAP_SETUID},
		{"CAP_SETGID", "to start the metadata proxy", 1 << unix.CAP_SETGID},
		{"CAP_KILL", "to replace the metadata proxy", 1 << unix.CAP_KILL},
	}
	vpnCapabilities = []capability{
		{"CAP_NET_BIND_SERVICE", "for strongSwan's port", 1 << unix.CAP_NET_BIND_SERVICE},
	}
	// fastPathCapabilities are what the L2 agent needs in addition. Without them it carries on with OVS alone.
	fastPathCapabilities = []capability{
		{"CAP_BPF", "to load programs and maps", 1<<unix.CAP_BPF | 1<<unix.CAP_SYS_ADMIN},
		{"CAP_PERFMON", "to pass the verifier", 1<<unix.CAP_PERFMON | 1<<unix.CAP_SYS_ADMIN},
		{"CAP_NET_ADMIN", "to attach programs and tune conntrack", 1 << unix.CAP_NET_ADMIN},
	}
)

// RequireCapabilities names all capabilities that the agent cannot work without, and that this process lacks.
func (s *Settings) RequireCapabilities() error {
	needed := agentCapabilities[s.Agent]
	if s.Switch.Firewall == model.HybridFirewall {
		needed = slices.Concat(needed, hybridCapabilities)
	}
	if s.Switch.MetadataPath != nil {
		needed = slices.Concat(needed, metadataPathCapabilities)
	}
	if s.Router.Extensions.VPN {
		needed = slices.Concat(needed, vpnCapabilities)
	}
	return requireCapabilities(string(s.Agent), needed)
}

// RequireFastPathCapabilities names all that the L2 agent's fast path needs, and that this process lacks.
func RequireFastPathCapabilities() error {
	return requireCapabilities("the fast path", fastPathCapabilities)
}

// requireCapabilities names all of the needed capabilities that the process lacks.
func requireCapabilities(who string, needed []capability) error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read the capabilities of the process: %w", err)
	}
	effective := uint64(sets[1].Effective)<<32 | uint64(sets[0].Effective)
	var missing []string
	for _, c := range needed {
		if effective&c.grantedBy == 0 {
			missing = append(missing, fmt.Sprintf("%s (%s)", c.name, c.purpose))
		}
	}
	if missing == nil {
		return nil
	}
	return fmt.Errorf("%s lacks %s; grant that with AmbientCapabilities= or setpriv, or run as root", who, strings.Join(missing, ", "))
}
