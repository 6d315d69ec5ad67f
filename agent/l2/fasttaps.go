package l2

import (
	"errors"
	"fmt"

	"shunt/agent/host"
	"shunt/maps"
)

func (p *port) hybridPlugged() bool { return p.device.Name == p.id.SwitchVeth() }

// inputOf returns the device on which a port's packets come from its guest. For a hybrid-plugged port that is the
// tap, so that the Linux bridge and its iptables rules are part of the slow path.
func inputOf(p *port) (maps.Attachment, error) {
	if !isKernelDevice(p.device) {
		return maps.Attachment{}, fmt.Errorf("OVS interfaces of type %s have no hook", p.device.Type)
	}
	if p.device.Index == 0 || p.device.MTU == 0 {
		return maps.Attachment{}, errors.New("OVS does not know its device yet")
	}
	if !p.hybridPlugged() {
		return maps.Attachment{Ifindex: maps.Ifindex(p.device.Index), MTU: p.device.MTU}, nil
	}
	tap, tapErr := host.DeviceNamed(p.id.TapDevice())
	bridge, bridgeErr := host.DeviceNamed(p.id.HybridBridge())
	if tapErr != nil || bridgeErr != nil || tap.Master != bridge.Index {
		return maps.Attachment{}, fmt.Errorf("%s is not in the bridge %s", p.id.TapDevice(), p.id.HybridBridge())
	}
	return maps.Attachment{Ifindex: maps.Ifindex(tap.Index), MTU: min(tap.MTU, p.device.MTU)}, nil
}

// followTaps notices what OVSDB cannot show: a hybrid-plugged port's tap comes and goes with its guest.
func (f *accelerator) followTaps() error {
	changed, complete, err := f.links.Changed()
	if complete && len(changed) == 0 {
		return nil
	}
	for _, p := range f.agent.ports {
		if p.hybridPlugged() && (!complete || changed[p.id.TapDevice()]) {
			f.dirtyPorts.add(p)
		}
	}
	return err
}
