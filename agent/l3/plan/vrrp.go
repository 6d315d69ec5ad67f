package plan

import (
	"errors"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"shunt/agent/model"
)

// The daemons of an HA router.
const (
	Keepalived model.Service = "keepalived"
	Conntrackd model.Service = "conntrackd"
	// stockMonitor is the process with which the stock agent watches an HA router. It is only ever stopped.
	stockMonitor model.Service = "neutron-keepalived-state-change-monitor"
)

// VRRP is a node's part in choosing an HA router's primary.
type VRRP struct {
	VRRPFiles
	// Address is in the namespace for as long as the node is primary.
	Address netip.Addr
	State   model.HAState
	// Adopted says that keepalived runs already. It then gives the namespace its addresses and routes.
	Adopted bool
	// Routes are those that keepalived is to give a primary.
	Routes []Route
	// HealthCheck is the script that keepalived runs from HealthCheckFile, or empty.
	HealthCheck, HealthCheckFile string
}

// Waiting reports whether the node stays out of VRRP, because its HA port is not wired yet.
func (v *VRRP) Waiting() bool { return v.Keepalived.Config == "" }

// VRRPFiles says where an HA router's daemons and state are, whichever agent has put them there.
type VRRPFiles struct {
	// Dir holds all but the pidfiles of keepalived and Monitor.
	Dir, StateFile string
	// Child is keepalived's VRRP process, which may outlive it.
	Keepalived, Child, Conntrackd, Monitor model.Daemon
	// ConntrackdLock and ConntrackdSocket keep conntrackd from starting if a dead one has left them.
	ConntrackdLock, ConntrackdSocket string
}

// FilesOfVRRP returns the files of a router, with no daemon to run.
func FilesOfVRRP(id model.RouterID, settings *model.RouterSettings) VRRPFiles {
	dir := filepath.Join(settings.HA.ConfigDir, string(id))
	daemon := func(service model.Service, pidFile string) model.Daemon {
		config := string(service) + ".conf"
		return model.Daemon{
			Service: service, Owner: string(id), ConfigFile: filepath.Join(dir, config), PIDFile: pidFile, Marker: "/" + string(id) + "/" + config,
		}
	}
	monitorPIDFile := string(id) + ".monitor.pid." + string(stockMonitor)
	return VRRPFiles{
		Dir: dir, StateFile: filepath.Join(dir, "state"),
		Keepalived: daemon(Keepalived, dir+".pid.keepalived"),
		Child:      daemon(Keepalived, dir+".pid.keepalived-vrrp"),
		Conntrackd: daemon(Conntrackd, filepath.Join(dir, "conntrackd.pid")),
		Monitor: model.Daemon{
			Service: stockMonitor, Owner: string(id) + ".monitor",
			PIDFile: filepath.Join(settings.Daemons.PIDDir, monitorPIDFile), Marker: monitorPIDFile,
			// From 2026.2 on it is a script, which must end its children. Before, it takes seconds, and has nothing to save.
			Grace: 2 * time.Second,
		},
		ConntrackdLock: filepath.Join(dir, "conntrackd.lock"), ConntrackdSocket: filepath.Join(dir, "conntrackd.ctl"),
	}
}

// VRRPNamespace names the namespace with r's HA port.
func VRRPNamespace(r *model.Router) string {
	if r.Distributed {
		return r.ID.SNATNamespace()
	}
	return r.ID.Namespace()
}

var linkLocalRange = netip.MustParsePrefix("169.254.0.0/16")

// VirtualAddress returns the one address that the primary advertises, on which stock nodes agree: the virtual router
// ID, in the first link-local /24 that has no other use. It is the zero Prefix if there is none.
func VirtualAddress(vrrp *model.VRRP) netip.Prefix {
	used := append([]netip.Prefix{LinkRange, hostPrefix(model.MetadataIPv4)}, vrrp.Port.Addresses...)
	address := linkLocalRange.Addr().As4()
	for third := range 256 {
		address[2], address[3] = byte(third), vrrp.ID
		if candidate := netip.PrefixFrom(netip.AddrFrom4(address), 24); !slices.ContainsFunc(used, candidate.Overlaps) {
			return candidate
		}
	}
	return netip.Prefix{}
}

// addVRRP hands the addresses and routes of ns over to keepalived, and adds the HA port.
func (c *compiler) addVRRP(ns *Namespace) (err error) {
	vrrp, settings := c.router.VRRP, &c.Settings.HA
	if strings.ContainsFunc(settings.AuthPassword, unicode.IsControl) {
		return errors.New("ha_vrrp_auth_password holds a control character")
	}
	v := &VRRP{
		VRRPFiles: FilesOfVRRP(c.router.ID, c.Settings),
		Address:   VirtualAddress(vrrp).Addr(), State: model.HABackup, Adopted: c.Running, Routes: ns.Routes,
	}
	if c.Primary {
		v.State = model.HAPrimary
	}
	c.virtualize(ns)
	// A node that has joined stays: the port's status flaps whenever an L2 agent restarts.
	if c.Running || (vrrp.Wired && c.Connected) {
		c.keepalived(v, ns)
		if settings.Conntrackd.Enabled {
			err = v.conntrackd(vrrp, &settings.Conntrackd)
		}
	}
	port := newDevice(vrrp.Device(), &vrrp.Port)
	port.Virtual = []netip.Prefix{VirtualAddress(vrrp)}
	ns.Devices, ns.Routes, ns.VRRP = append(ns.Devices, port), nil, v
	return err
}

// virtualize keeps a backup silent. Its devices have the primary's MACs, so one frame from them, be it only an IPv6
// multicast report, would draw the router's traffic to this node.
func (c *compiler) virtualize(ns *Namespace) {
	ns.Sysctls = slices.DeleteFunc(ns.Sysctls, func(s model.Sysctl) bool {
		// Switching forwarding off again would send such reports.
		return s.Path == addressGeneration || (s.Path == ipv6Forwarding && !c.Primary)
	})
	if c.IPv6 {
		ns.Sysctls = append(ns.Sysctls, model.Sysctl{Path: addressGeneration, Value: "1"})
	}
	for i := range ns.Devices {
		d := &ns.Devices[i]
		d.Virtual, d.Addresses = d.Addresses, nil
		if !c.hasIPv6(d.MTU) {
			continue
		}
		d.Virtual = append(d.Virtual, netip.PrefixFrom(d.MAC.LinkLocal(), 64))
		switch deaf := d.ipv6Sysctl("accept_ra", "0"); {
		case !d.External:
			d.Sysctls = []model.Sysctl{deaf}
		case c.Primary:
			d.Sysctls = append(d.Sysctls, d.ipv6Sysctl("forwarding", "1"))
		default:
			d.Sysctls = []model.Sysctl{deaf, d.ipv6Sysctl("forwarding", "0")}
		}
	}
}
