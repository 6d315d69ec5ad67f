package fastpath

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/loader"
	"shunt/maps"
)

// bondSettling is how long OVS carries a bond's traffic after a change. It has moved its cached flows by then, so no
// lease is earned on a leg that has failed.
const bondSettling = time.Second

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
	// nics is one device, or the legs of a bond.
	nics []maps.Ifindex
	// hashed says that a bond chooses a leg for each connection, so that one says nothing about the next.
	hashed bool
	// bondState differs whenever OVS may choose other legs.
	bondState string
	changedAt time.Time
	settling  bool
}

func (n *node) probeExits(settings model.SwitchSettings, interfaces []vswitch.Interface) {
	n.exits, n.devices = map[carrier]exit{}, map[maps.Ifindex]loader.Role{}
	for _, name := range set.Sorted(settings.BridgeMappings) {
		if settings.MetadataPath != nil && name == model.MetadataPhysicalNetwork {
			continue // Its bridge leads only to the proxy.
		}
		nics, err := n.nicsOf(settings.BridgeMappings[name], interfaces)
		if err != nil {
			n.limits = append(n.limits, fmt.Sprintf("physical network %s: %v", name, err))
			continue
		}
		way := physicalExit(nics)
		n.exits[carrier{physicalNetwork: name}] = way
		for _, nic := range way.nics {
			n.devices[nic] = loader.PortRole
		}
		if way.hashed {
			n.limits = append(n.limits, fmt.Sprintf("the handshakes of physical network %s: its bond has the mode balance-tcp", name))
		}
	}
	if len(settings.Tunnels.Types) > 0 {
		if err := n.probeUplink(settings, interfaces); err != nil {
			n.limits = append(n.limits, "tunnels: "+err.Error())
		}
	}
}

func physicalExit(nics []vswitch.Interface) exit {
	port := nics[0].Port
	way := exit{
		Attachment: maps.Attachment{Ifindex: maps.Ifindex(nics[0].Index), MTU: math.MaxInt},
		hashed:     port.BondMode == "balance-tcp", bondState: port.BondMode + port.ActiveLeg,
	}
	for _, nic := range nics {
		way.nics, way.MTU = append(way.nics, maps.Ifindex(nic.Index)), min(way.MTU, nic.MTU)
		way.bondState += fmt.Sprint(nic.InService)
	}
	return way
}

// nicsOf returns the device by which a bridge reaches the wire, or the legs of its bond.
func (n *node) nicsOf(bridge string, interfaces []vswitch.Interface) (nics []vswitch.Interface, err error) {
	var ports set.Of[string]
	for _, iface := range interfaces {
		if iface.Bridge == bridge && iface.Type != "patch" && iface.Type != "internal" {
			nics = append(nics, iface)
			ports.Add(iface.Port.Name)
		}
	}
	if len(ports) != 1 {
		return nil, fmt.Errorf("bridge %s has %d NICs or bonds, not one", bridge, len(ports))
	}
	for _, nic := range nics {
		switch reason := cmp.Or(n.copying[bridge], interfaceReason(nic)); {
		case reason != "":
			return nil, errors.New(reason)
		case !nic.IsKernelDevice() || nic.Index == 0 || nic.MTU == 0:
			return nil, fmt.Errorf("%s is not a device of the kernel", nic.Name)
		case nic.Port.Tag != 0:
			return nil, fmt.Errorf("OVS tags the traffic of %s", nic.Name)
		}
	}
	return nics, nil
}

// followBonds notes which bonds have lately changed.
func (n *node) followBonds(old node, now time.Time) {
	for of, way := range n.exits {
		was, known := old.exits[of]
		if way.changedAt = was.changedAt; known && was.bondState != way.bondState {
			way.changedAt = now
		}
		way.settling = now.Sub(way.changedAt) < bondSettling
		n.exits[of] = way
	}
}

func (n *node) settling() bool {
	for _, way := range n.exits {
		if way.settling {
			return true
		}
	}
	return false
}
