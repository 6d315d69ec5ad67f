package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	stdmaps "maps"
	"slices"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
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
	// devices are those besides ports that need hooks.
	devices map[maps.Ifindex]loader.Role
	limits  []string
}

// carrier is what takes segments to other nodes: a physical network, or tunnels of one type.
type carrier struct {
	physicalNetwork string
	tunnels         model.NetworkType
}

func carrierOf(segment model.Segment) carrier {
	switch {
	case segment.Type.Tunnelled():
		return carrier{tunnels: segment.Type}
	case segment.Type == model.NetworkLocal:
		return carrier{}
	default:
		return carrier{physicalNetwork: segment.PhysicalNetwork}
	}
}

// exit is the way by which a carrier's segments leave the node. The zero exit is one that stays on OVS.
type exit struct {
	maps.Attachment
	nic maps.Ifindex
}

// probeNode changes nothing.
func (s *Switch) probeNode(ctx context.Context) node {
	n := node{copying: copyingBridges(s.config.DB.Bridges())}
	n.slowReason = cmp.Or(nodeReason(s.config.DB.System()), n.copying[s.config.Settings.OVS.IntegrationBridge])
	if n.slowReason == "" {
		n.probeExits(s.config.Settings, s.config.DB.Interfaces())
		if n.uplink.IP.Is6() {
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

	w.node = now
	w.hooks.setOthers(now.devices)
	if now.slowReason != old.slowReason || !stdmaps.Equal(now.exits, old.exits) {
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

func (n *node) probeExits(settings model.SwitchSettings, interfaces []vswitch.Interface) {
	n.exits, n.devices = map[carrier]exit{}, map[maps.Ifindex]loader.Role{}
	for _, name := range slices.Sorted(stdmaps.Keys(settings.BridgeMappings)) {
		if settings.MetadataPath != nil && name == model.MetadataPhysicalNetwork {
			continue // Its bridge leads only to the proxy.
		}
		nic, err := n.nicOf(settings.BridgeMappings[name], interfaces)
		if err != nil {
			n.limits = append(n.limits, fmt.Sprintf("physical network %s: %v", name, err))
			continue
		}
		ifindex := maps.Ifindex(nic.Index)
		n.exits[carrier{physicalNetwork: name}] = exit{maps.Attachment{Ifindex: ifindex, MTU: nic.MTU}, ifindex}
		n.devices[ifindex] = loader.PortRole
	}
	for _, kind := range settings.Tunnels.Types {
		if kind != model.NetworkVXLAN {
			n.limits = append(n.limits, fmt.Sprintf("%s networks between nodes: of the tunnel types only VXLAN is accelerated", kind))
		}
	}
	if slices.Contains(settings.Tunnels.Types, model.NetworkVXLAN) {
		if err := n.probeUplink(settings, interfaces); err != nil {
			n.limits = append(n.limits, "VXLAN: "+err.Error())
		}
	}
}

// checksumLimits is for VXLAN over IPv6. TC cannot write an outer checksum, since it does not know whether the inner one is
// still left to the NIC. Packets that arrive with one are taken from the kernel's VXLAN device, which has verified it.
func checksumLimits(ctx context.Context, settings model.SwitchSettings, switchd *ovs.Switchd) []string {
	if settings.OVS.Datapath != model.KernelDatapath || settings.Tunnels.NoChecksum {
		return nil
	}
	// Nothing depends on the answer, and the next probe asks again.
	if sums, _ := switchd.AtLeast(ctx, 3, 4); !sums {
		return nil
	}
	return []string{"what is sent by VXLAN: since 3.4, OVS adds a UDP checksum over IPv6 unless tunnel_csum is set to false"}
}

// nicOf returns the one device by which a bridge reaches the wire. With several, only OVS knows which to use.
func (n *node) nicOf(bridge string, interfaces []vswitch.Interface) (vswitch.Interface, error) {
	var nics []vswitch.Interface
	for _, iface := range interfaces {
		if iface.Bridge == bridge && iface.Type != "patch" && iface.Type != "internal" {
			nics = append(nics, iface)
		}
	}
	if len(nics) != 1 {
		return vswitch.Interface{}, fmt.Errorf("bridge %s has %d NICs, not one", bridge, len(nics))
	}
	switch nic := nics[0]; {
	case n.copying[bridge] != "" || interfaceReason(nic) != "":
		return nic, errors.New(cmp.Or(n.copying[bridge], interfaceReason(nic)))
	case !nic.IsKernelDevice() || nic.Index == 0 || nic.MTU == 0:
		return nic, fmt.Errorf("%s is not a device of the kernel", nic.Name)
	case nic.Port.Tag != 0:
		return nic, fmt.Errorf("OVS tags the traffic of %s", nic.Name)
	default:
		return nic, nil
	}
}

// nicBehind returns the NIC by which an internal port's frames reach the wire as they are.
func (n *node) nicBehind(internal vswitch.Interface, interfaces []vswitch.Interface) (vswitch.Interface, error) {
	if reason := interfaceReason(internal); reason != "" {
		return vswitch.Interface{}, errors.New(reason)
	}
	if internal.Port.Tag != 0 {
		return vswitch.Interface{}, fmt.Errorf("OVS tags the traffic of %s", internal.Name)
	}
	return n.nicOf(internal.Bridge, interfaces)
}

func (n *node) probeUplink(settings model.SwitchSettings, interfaces []vswitch.Interface) error {
	tunnels := settings.Tunnels
	switch {
	case n.copying[tunnels.Bridge] != "":
		return errors.New(n.copying[tunnels.Bridge])
	case tunnels.Checksum && settings.OVS.Datapath == model.KernelDatapath:
		return errors.New("tunnel_csum is set")
	case netdev.UnderIPsec(tunnels.LocalIP):
		return errors.New("the underlay is under IPsec")
	}
	holder, err := netdev.WithAddress(tunnels.LocalIP)
	if err != nil {
		return err
	}
	ifindex, mtu := maps.Ifindex(holder.Index), holder.MTU
	if i := slices.IndexFunc(interfaces, func(i vswitch.Interface) bool { return i.Name == holder.Name && i.Type == "internal" }); i >= 0 {
		iface := interfaces[i]
		nic, err := n.nicBehind(iface, interfaces)
		switch {
		case err == nil:
			ifindex, mtu = maps.Ifindex(nic.Index), min(mtu, nic.MTU)
		// The userspace datapath's tunnels never pass the port's device.
		case settings.OVS.Datapath != model.KernelDatapath || isPoliced(iface):
			return err
		}
		// Otherwise the hooks go on the port itself, and its bridge goes on doing whatever it does.
	}

	port := cmp.Or(tunnels.VXLANPort, model.DefaultVXLANPort)
	_, shared := n.devices[ifindex]
	n.uplink = loader.Uplink{Ifindex: ifindex, IP: tunnels.LocalIP, MAC: holder.MAC, Port: port, Shared: shared}
	n.exits[carrier{tunnels: model.NetworkVXLAN}] = exit{maps.Attachment{MTU: mtu - tunnels.Overhead(model.NetworkVXLAN)}, ifindex}
	n.devices[ifindex] = loader.UplinkRole
	// OVS makes this device with the first tunnel port, and only on the kernel datapath.
	if device, err := netdev.Named(fmt.Sprintf("vxlan_sys_%d", port)); err == nil && settings.OVS.Datapath == model.KernelDatapath {
		n.devices[maps.Ifindex(device.Index)] = loader.TunnelRole
	}
	return nil
}
