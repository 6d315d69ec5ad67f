package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

// probeUplink finds the device that carries the tunnels.
func (n *node) probeUplink(settings model.SwitchSettings, interfaces []vswitch.Interface) error {
	tunnels, kernel := settings.Tunnels, settings.OVS.Datapath == model.KernelDatapath
	switch {
	case n.copying[tunnels.Bridge] != "":
		return errors.New(n.copying[tunnels.Bridge])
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
		case !kernel || isPoliced(iface):
			return err
		}
		// Otherwise the hooks go on the port itself, and its bridge goes on doing whatever it does.
	}

	_, shared := n.devices[ifindex]
	n.uplink = loader.Uplink{
		Ifindex: ifindex, IP: tunnels.LocalIP, MAC: holder.MAC, Port: cmp.Or(tunnels.VXLANPort, model.DefaultVXLANPort), Shared: shared,
	}
	n.devices[ifindex] = loader.UplinkRole
	for _, kind := range tunnels.Types {
		if kind == model.NetworkGRE && (tunnels.LocalIP.Is6() || tunnels.Checksum && !kernel) {
			n.limits = append(n.limits, "GRE networks between nodes: GRE is accelerated only over IPv4 and without a checksum")
			continue
		}
		n.exits[carrier{tunnels: kind}] = exit{Attachment: maps.Attachment{MTU: mtu - tunnels.Overhead(kind)}, nics: []maps.Ifindex{ifindex}}
		// OVS makes this device with the first tunnel port of its type.
		if device, err := netdev.Named(n.tunnelDevice(kind)); err == nil && kernel {
			n.devices[maps.Ifindex(device.Index)] = loader.TunnelRole
			n.uplink.Devices[maps.EncapsulationOf(kind)] = maps.Ifindex(device.Index)
		}
	}
	return nil
}

func (n *node) tunnelDevice(kind model.NetworkType) string {
	switch kind {
	case model.NetworkGRE:
		return "gre_sys"
	case model.NetworkGeneve:
		return "genev_sys_6081"
	default:
		return fmt.Sprintf("vxlan_sys_%d", n.uplink.Port)
	}
}

// nicBehind returns the NIC by which an internal port's frames reach the wire as they are.
func (n *node) nicBehind(internal vswitch.Interface, interfaces []vswitch.Interface) (vswitch.Interface, error) {
	nics, err := n.nicsOf(internal.Bridge, interfaces)
	switch reason := interfaceReason(internal); {
	case reason != "":
		err = errors.New(reason)
	case internal.Port.Tag != 0:
		err = fmt.Errorf("OVS tags the traffic of %s", internal.Name)
	case len(nics) > 1:
		err = fmt.Errorf("bridge %s has a bond", internal.Bridge)
	case err == nil:
		return nics[0], nil
	}
	return vswitch.Interface{}, err
}

// checksumLimits says what an outer UDP checksum leaves to OVS. TC cannot have the kernel give each segment its own.
func checksumLimits(ctx context.Context, settings model.SwitchSettings, switchd *ovs.Switchd) []string {
	const bulk = "segmentation-offloaded packets that are sent by VXLAN or Geneve: "
	switch tunnels := settings.Tunnels; {
	case settings.OVS.Datapath != model.KernelDatapath || tunnels.NoChecksum:
	case tunnels.Checksum:
		return []string{bulk + "tunnel_csum is set"}
	case tunnels.LocalIP.Is6():
		// Nothing depends on the answer, and the next probe asks again.
		if sums, _ := switchd.AtLeast(ctx, 3, 4); sums {
			return []string{bulk + "since 3.4, OVS adds a UDP checksum over IPv6 unless tunnel_csum is set to false"}
		}
	}
	return nil
}
