package fastpath

import (
	"errors"
	"fmt"

	"shunt/agent/linux/netdev"
	"shunt/agent/ovs/vswitch"
	"shunt/maps"
)

func (p Port) hybridPlugged() bool { return p.Device.Name == p.ID.SwitchVeth() }

// entrance returns where the port's packets enter OVS.
func (p Port) entrance() vswitch.Entrance {
	if p.Trunk.Name != "" {
		return p.Trunk
	}
	return vswitch.Entrance{Interface: p.Device}
}

// inputOf returns the device on which a port's packets come from its guest. For a hybrid-plugged port that is the
// tap, so that the Linux bridge and its iptables rules are part of the slow path.
func inputOf(p Port) (maps.Attachment, error) {
	entrance := p.entrance()
	if !entrance.IsKernelDevice() {
		return maps.Attachment{}, fmt.Errorf("OVS interfaces of type %s have no hook", entrance.Type)
	}
	if entrance.Index == 0 || entrance.MTU == 0 {
		return maps.Attachment{}, errors.New("OVS does not know its device yet")
	}
	if !p.hybridPlugged() {
		return maps.Attachment{Ifindex: maps.Ifindex(entrance.Index), VLAN: entrance.VLAN, MTU: entrance.MTU}, nil
	}
	tap, tapErr := netdev.Named(p.ID.TapDevice())
	bridge, bridgeErr := netdev.Named(p.ID.HybridBridge())
	if tapErr != nil || bridgeErr != nil || tap.Master != bridge.Index {
		return maps.Attachment{}, fmt.Errorf("%s is not in the bridge %s", p.ID.TapDevice(), p.ID.HybridBridge())
	}
	return maps.Attachment{Ifindex: maps.Ifindex(tap.Index), MTU: min(tap.MTU, p.Device.MTU)}, nil
}

// followTaps notices what OVSDB cannot show: a hybrid-plugged port's tap comes and goes with its guest.
func (s *Switch) followTaps() error {
	changed, complete, err := s.links.Changed()
	if complete && len(changed) == 0 {
		return nil
	}
	for id, p := range s.ports {
		if p.hybridPlugged() && (!complete || changed[p.ID.TapDevice()]) {
			s.dirtyPorts[id] = true
		}
	}
	return err
}
