package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	stdmaps "maps"
	"reflect"
	"slices"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

// node is what the fast path can serve on this node, ports aside. Whatever it would not reproduce stays on OVS.
type node struct {
	// slowReason says why nothing is accelerated, if nothing is.
	slowReason string
	// copying says, by bridge, why the bridge has to see every packet.
	copying map[string]string
	exits   map[carrier]exit
	uplink  loader.Uplink
	// devices are those besides ports that may need hooks.
	devices map[maps.Ifindex]loader.Role
	limits  []string
	// tcx says that hooks need no qdisc.
	tcx bool
}

// probeNode changes nothing.
func (s *Switch) probeNode(ctx context.Context) node {
	n := node{copying: copyingBridges(s.config.DB.Bridges()), tcx: loader.HasTCX()}
	n.slowReason = cmp.Or(nodeReason(s.config.DB.System()), n.copying[s.config.Settings.OVS.IntegrationBridge])
	if n.slowReason == "" {
		n.probeExits(s.config.Settings, s.config.DB.Interfaces())
		if n.uplink.Ifindex != 0 {
			n.limits = append(n.limits, checksumLimits(ctx, s.config.Settings, s.config.Switchd)...)
		}
	} else {
		n.limits = []string{"all traffic: " + n.slowReason}
	}
	return n
}

func (s *Switch) updateNode(ctx context.Context) error {
	w := s.written
	if !s.probeDue && stdmaps.Equal(w.node.copying, copyingBridges(s.config.DB.Bridges())) {
		return nil
	}
	s.probeDue = false
	old, now, tcp := w.node, s.probeNode(ctx), false
	if now.slowReason == "" {
		err := s.tuneConntrack(ctx)
		if tcp = err == nil; !tcp {
			now.limits = append(now.limits, "TCP: conntrack cannot be made to tolerate the packets that it misses: "+err.Error())
		}
	}
	for _, limit := range now.limits {
		if !slices.Contains(old.limits, limit) {
			s.log.Warn("some traffic stays on OVS", "limit", limit)
		}
	}

	now.followBonds(old, time.Now())
	w.node = now
	if now.slowReason != old.slowReason || !stdmaps.Equal(now.copying, old.copying) || !reflect.DeepEqual(now.exits, old.exits) {
		s.markAll()
	}
	err := errors.Join(w.maps.SetUplink(now.uplink), w.maps.AllowTCP(tcp))
	if err == nil && now.uplink != old.uplink {
		return s.endExitLeases()
	}
	return err
}

func (s *Switch) showLimits() { s.status.setLimits(s.written.limits()) }

func (w *written) limits() []string {
	limits := slices.Clone(w.node.limits)
	for _, ifindex := range slices.Sorted(stdmaps.Keys(w.node.devices)) {
		if refusal := w.hooks.refused[ifindex]; refusal != "" {
			limits = append(limits, fmt.Sprintf("traffic through the device with index %d: %s", ifindex, refusal))
		}
	}
	return append(limits, slices.Sorted(stdmaps.Keys(w.shortages))...)
}

// nodeReason says why the whole node stays on OVS, if it does.
func nodeReason(system vswitch.System) string {
	switch {
	case system.DPDKInitialized:
		return "OVS uses DPDK"
	case system.OtherConfig["hw-offload"] == "true":
		return "OVS offloads flows to hardware"
	case conntrack.AssignsHelpers():
		return "conntrack assigns helpers by itself (net.netfilter.nf_conntrack_helper)"
	default:
		return ""
	}
}

func copyingBridges(bridges []vswitch.Bridge) map[string]string {
	copying := map[string]string{}
	for _, b := range bridges {
		switch {
		case b.Mirrors:
			copying[b.Name] = fmt.Sprintf("bridge %s has a mirror", b.Name)
		case b.SFlow:
			copying[b.Name] = fmt.Sprintf("bridge %s exports sFlow", b.Name)
		case b.IPFIX:
			copying[b.Name] = fmt.Sprintf("bridge %s exports IPFIX", b.Name)
		case b.NetFlow:
			copying[b.Name] = fmt.Sprintf("bridge %s exports NetFlow", b.Name)
		}
	}
	return copying
}

// interfaceReason says what OVS does to an interface's traffic that the fast path would not.
func interfaceReason(iface vswitch.Interface) string {
	switch qos := iface.Port.QoSType; {
	case isPoliced(iface):
		return iface.Name + " has a rate limit"
	// Nova gives every port a linux-noop row, only to keep OVS away from the device's qdisc.
	case qos != "" && qos != "linux-noop":
		return fmt.Sprintf("%s has a rate limit (QoS of type %s)", iface.Name, qos)
	default:
		return ""
	}
}
