package l2

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	stdmaps "maps"
	"slices"

	"shunt/agent/host"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/loader"
	"shunt/maps"
)

// survey is what the fast path can serve on this node, ports aside. Whatever it would not reproduce stays on OVS.
type survey struct {
	// obstacle says why nothing is accelerated, if nothing is.
	obstacle string
	// copying says, by bridge, why the bridge has to see every packet.
	copying map[string]string
	exits   map[*bridge]exit
	uplink  loader.Uplink
	// devices are those besides ports that need hooks.
	devices map[maps.Ifindex]loader.Role
	tcp     bool
	limits  []string
}

// exit is the way by which a bridge's networks leave the node. The zero exit is one that stays on OVS.
type exit struct {
	maps.Attachment
	nic maps.Ifindex
}

// takeSurvey only looks. TCP is not allowed yet, because that takes a change to conntrack.
func (f *accelerator) takeSurvey() survey {
	s := survey{copying: copyingBridges(f.agent.db.Bridges())}
	if s.obstacle = cmp.Or(f.nodeObstacle(), s.copying[f.agent.integration.name]); s.obstacle == "" {
		f.surveyExits(&s)
	} else {
		s.limits = []string{"all traffic: " + s.obstacle}
	}
	return s
}

func (f *accelerator) updateSurvey(ctx context.Context) error {
	s := f.compiled
	if !f.surveyDue && stdmaps.Equal(s.survey.copying, copyingBridges(f.agent.db.Bridges())) {
		return nil
	}
	f.surveyDue = false
	old, now := s.survey, f.takeSurvey()
	if now.obstacle == "" {
		err := f.tuneConntrack(ctx)
		if now.tcp = err == nil; !now.tcp {
			now.limits = append(now.limits, "TCP: conntrack cannot be made to tolerate the packets that it misses: "+err.Error())
		}
	}
	for _, limit := range now.limits {
		if !slices.Contains(old.limits, limit) {
			f.agent.log.Warn("some traffic stays on OVS", "limit", limit)
		}
	}

	s.survey = now
	s.hooks.setOthers(now.devices)
	for _, iface := range f.agent.db.Interfaces() {
		if _, hooked := old.devices[maps.Ifindex(iface.Index)]; hooked {
			s.hooks.notePolicing(iface)
		}
	}
	f.showLimits()
	if now.obstacle != old.obstacle || !stdmaps.Equal(now.exits, old.exits) {
		f.markAll()
	}
	err := errors.Join(s.maps.SetUplink(now.uplink), s.maps.AllowTCP(now.tcp))
	if err == nil && now.uplink != old.uplink {
		return f.endExitLeases()
	}
	return err
}

func (f *accelerator) showLimits() {
	s := f.compiled
	limits := slices.Clone(s.survey.limits)
	for _, ifindex := range slices.Sorted(stdmaps.Keys(s.survey.devices)) {
		if refusal := s.hooks.refused[ifindex]; refusal != "" {
			limits = append(limits, fmt.Sprintf("traffic through the device with index %d: %s", ifindex, refusal))
		}
	}
	f.board.setLimits(limits)
}

func (f *accelerator) nodeObstacle() string {
	switch system := f.agent.db.System(); {
	case system.DPDKInitialized:
		return "OVS uses DPDK"
	case system.OtherConfig["hw-offload"] == "true":
		return "OVS offloads flows to hardware"
	case host.AssignsHelpers():
		return "conntrack assigns helpers by itself (net.netfilter.nf_conntrack_helper)"
	default:
		return ""
	}
}

func copyingBridges(bridges []ovs.Bridge) map[string]string {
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

func isKernelDevice(iface ovs.Interface) bool { return iface.Type == "" || iface.Type == "system" }

func isPoliced(iface ovs.Interface) bool {
	return iface.PolicingRate != 0 || iface.PolicingPacketRate != 0
}

// interfaceObstacle says what OVS does to an interface's traffic that the fast path would not.
func interfaceObstacle(iface ovs.Interface) string {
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

// tunnelObstacle says why networks of a type reach other nodes through OVS, whatever the underlay.
func tunnelObstacle(kind model.NetworkType) string {
	if kind.Tunnelled() && kind != model.NetworkVXLAN {
		return fmt.Sprintf("%s networks between nodes: of the tunnel types only VXLAN is accelerated", kind)
	}
	return ""
}

func (f *accelerator) surveyExits(s *survey) {
	a := f.agent
	s.exits, s.devices = map[*bridge]exit{}, map[maps.Ifindex]loader.Role{}
	interfaces := a.db.Interfaces()
	for _, b := range a.outer {
		if b == a.tunnel {
			continue
		}
		nic, err := s.nicOf(b.name, interfaces)
		if err != nil {
			s.limits = append(s.limits, fmt.Sprintf("physical network %s: %v", b.physicalNetwork, err))
			continue
		}
		ifindex := maps.Ifindex(nic.Index)
		s.exits[b], s.devices[ifindex] = exit{maps.Attachment{Ifindex: ifindex, MTU: nic.MTU}, ifindex}, loader.PortRole
	}
	for _, kind := range a.settings.Tunnels.Types {
		if reason := tunnelObstacle(kind); reason != "" {
			s.limits = append(s.limits, reason)
		}
	}
	if slices.Contains(a.settings.Tunnels.Types, model.NetworkVXLAN) {
		if err := f.surveyUplink(s, interfaces); err != nil {
			s.limits = append(s.limits, "VXLAN: "+err.Error())
		}
	}
}

// nicOf returns the one device by which a bridge reaches the wire. With several, only OVS knows which to use.
func (s *survey) nicOf(bridge string, interfaces []ovs.Interface) (ovs.Interface, error) {
	var nics []ovs.Interface
	for _, iface := range interfaces {
		if iface.Bridge == bridge && iface.Type != "patch" && iface.Type != "internal" {
			nics = append(nics, iface)
		}
	}
	if len(nics) != 1 {
		return ovs.Interface{}, fmt.Errorf("bridge %s has %d NICs, not one", bridge, len(nics))
	}
	switch nic := nics[0]; {
	case s.copying[bridge] != "" || interfaceObstacle(nic) != "":
		return nic, errors.New(cmp.Or(s.copying[bridge], interfaceObstacle(nic)))
	case !isKernelDevice(nic) || nic.Index == 0 || nic.MTU == 0:
		return nic, fmt.Errorf("%s is not a device of the kernel", nic.Name)
	case nic.Port.Tag != 0:
		return nic, fmt.Errorf("OVS tags the traffic of %s", nic.Name)
	default:
		return nic, nil
	}
}

// nicBehind returns the NIC by which an internal port's frames reach the wire as they are.
func (s *survey) nicBehind(internal ovs.Interface, interfaces []ovs.Interface) (ovs.Interface, error) {
	if reason := interfaceObstacle(internal); reason != "" {
		return ovs.Interface{}, errors.New(reason)
	}
	if internal.Port.Tag != 0 {
		return ovs.Interface{}, fmt.Errorf("OVS tags the traffic of %s", internal.Name)
	}
	return s.nicOf(internal.Bridge, interfaces)
}

func (f *accelerator) surveyUplink(s *survey, interfaces []ovs.Interface) error {
	a := f.agent
	tunnels := a.settings.Tunnels
	switch {
	case s.copying[a.tunnel.name] != "":
		return errors.New(s.copying[a.tunnel.name])
	case tunnels.Checksum && a.settings.OVS.Datapath == model.KernelDatapath:
		return errors.New("tunnel_csum is set")
	case host.UnderIPsec(tunnels.LocalIP):
		return errors.New("the underlay is under IPsec")
	}
	holder, err := host.DeviceWithAddress(tunnels.LocalIP)
	if err != nil {
		return err
	}
	ifindex, mtu := maps.Ifindex(holder.Index), holder.MTU
	if iface, _ := a.db.Interface(holder.Name); iface.Type == "internal" {
		nic, err := s.nicBehind(iface, interfaces)
		switch {
		case err == nil:
			ifindex, mtu = maps.Ifindex(nic.Index), min(mtu, nic.MTU)
		// The userspace datapath's tunnels never pass the port's device.
		case a.settings.OVS.Datapath != model.KernelDatapath || isPoliced(iface):
			return err
		}
		// Otherwise the hooks go on the port itself, and its bridge goes on doing whatever it does.
	}

	port := cmp.Or(tunnels.VXLANPort, defaultVXLANPort)
	_, shared := s.devices[ifindex]
	s.uplink = loader.Uplink{Ifindex: ifindex, IP: tunnels.LocalIP, MAC: holder.MAC, Port: port, Shared: shared}
	s.exits[a.tunnel], s.devices[ifindex] = exit{maps.Attachment{MTU: mtu - tunnels.Overhead(model.NetworkVXLAN)}, ifindex}, loader.UplinkRole
	// OVS makes this device with the first tunnel port, and only on the kernel datapath.
	if device, err := host.DeviceNamed(fmt.Sprintf("vxlan_sys_%d", port)); err == nil && a.settings.OVS.Datapath == model.KernelDatapath {
		s.devices[maps.Ifindex(device.Index)] = loader.TunnelRole
	}
	return nil
}
