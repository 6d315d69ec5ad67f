// Package trunk plugs the ports of trunks into the integration bridge, and unplugs them.
//
// A trunk's VM is plugged into a bridge of its own, which os-vif makes and which switches by VLAN tag. The parent port
// and each subport are a pair of patch ports from there to the integration bridge, where they are ports like any other.
package trunk

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"slices"
	"strings"
	"time"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
)

// The prefixes of the patch ports' names are the stock agent's.
const (
	parentInner, parentOuter   = "tpi-", "tpt-"
	subportInner, subportOuter = "spi-", "spt-"
)

// emptyLifetime is how long a trunk's bridge may be without a VM. Nova makes the bridge first.
const emptyLifetime = time.Minute

// isPatch reports whether an interface is either end of a trunk's parent port or subport.
func isPatch(iface vswitch.Interface) bool {
	prefix := iface.Name[:min(len(iface.Name), len(parentInner))]
	return iface.Type == "patch" && slices.Contains([]string{parentInner, parentOuter, subportInner, subportOuter}, prefix)
}

// patchName cuts a UUID as the stock agent does. Names from a topology stay whole: they often begin alike, and a
// patch port is no kernel device.
func patchName(prefix string, id model.PortID) string {
	const uuidLength = 36
	name := prefix + string(id)
	if len(id) != uuidLength || strings.Count(string(id), "-") != 4 {
		return name
	}
	return name[:vswitch.MaxDeviceName]
}

// Extension is the trunk extension. The zero value is ready for use.
type Extension struct {
	// interfaces names those of the trunks' bridges, and their patch ports on the integration bridge.
	interfaces set.Of[string]
	// emptySince has the bridges that have no VM.
	emptySince map[string]time.Time
	// entrances has the ports whose patch ports are as they should be, and moved those whose entry has changed.
	entrances map[model.PortID]vswitch.Entrance
	moved     []model.PortID
}

// Devices returns the patch ports of all trunks.
func (e *Extension) Devices(pass *plan.Pass) *plan.Devices {
	due := len(e.emptySince) > 0 || slices.ContainsFunc(pass.Ports, func(p plan.Port) bool { return isPatch(p.Device) })
	for name := range pass.Changed.Interfaces {
		iface := pass.State.Interfaces[name]
		ours := onTrunkBridge(pass, iface) || iface.Bridge == pass.Integration.Name && isPatch(iface)
		due = due || ours || e.interfaces.Has(name)
		e.interfaces.Put(name, ours)
	}
	if !due {
		return nil
	}
	w := wiring{pass: pass, entrances: map[model.PortID]vswitch.Entrance{}, Devices: plan.Devices{
		Purpose: "plug the ports of trunks", Trunks: map[model.TrunkID]model.TrunkState{},
		Rows: vswitch.Rows{Labels: map[string]map[string]string{}},
	}}
	vms, emptySince := e.vms(pass), map[string]time.Time{}
	for _, bridge := range set.Sorted(vms) {
		if vms[bridge].PortID() == "" {
			emptySince[bridge] = cmp.Or(e.emptySince[bridge], pass.Now)
		} else {
			w.connectTrunk(vms[bridge])
		}
	}
	e.emptySince = emptySince
	e.setEntrances(w.entrances)
	w.sweep(e.interfaces, emptySince)
	return &w.Devices
}

func onTrunkBridge(pass *plan.Pass, iface vswitch.Interface) bool {
	programmed := func(b *plan.Bridge) bool { return b.Name == iface.Bridge }
	return strings.HasPrefix(iface.Bridge, model.TrunkBridgePrefix) && !programmed(pass.Integration) && !slices.ContainsFunc(pass.Outer, programmed)
}

// vms returns the VM's interface on each trunk's bridge, or zero.
func (e *Extension) vms(pass *plan.Pass) map[string]vswitch.Interface {
	vms := map[string]vswitch.Interface{}
	for name := range e.interfaces {
		iface := pass.State.Interfaces[name]
		if !onTrunkBridge(pass, iface) {
			continue
		}
		vm := vms[iface.Bridge]
		if iface.PortID() != "" && !isPatch(iface) && iface.Supersedes(vm) {
			vm = iface
		}
		vms[iface.Bridge] = vm
	}
	return vms
}

// wiring gathers the devices of one pass.
type wiring struct {
	pass *plan.Pass
	plan.Devices
	// claimed has the names of the patch ports that are wanted.
	claimed set.Of[string]
	// unknown has the bridges whose subports stay as they are, because the source has not said what they should be.
	unknown   set.Of[string]
	entrances map[model.PortID]vswitch.Entrance
}

func (w *wiring) connectTrunk(vm vswitch.Interface) {
	if !w.connect(vm, parentInner, parentOuter, vm.PortID(), vm.ExternalIDs["attached-mac"], 0) {
		return
	}
	switch p := w.pass.State.Ports[vm.PortID()]; {
	case p == nil || p.Answer == nil:
		w.unknown.Add(vm.Bridge)
	case p.Answer.Trunk != nil:
		w.Trunks[p.Answer.Trunk.ID] = w.connectSubports(vm, p.Answer.Trunk)
	}
}

// connect leads a port from a trunk's bridge to the integration bridge, unless another has claimed the names.
func (w *wiring) connect(vm vswitch.Interface, innerPrefix, outerPrefix string, id model.PortID, mac string, vlan model.SegmentID) bool {
	bridge, inner, outer := vm.Bridge, patchName(innerPrefix, id), patchName(outerPrefix, id)
	if w.claimed.Has(inner) {
		w.pass.Log(slog.LevelError, "cannot plug a port of a trunk: another has the same patch port",
			slog.Any("port", id), slog.String("bridge", bridge), slog.String("patch", inner))
		return false
	}
	w.claimed.Add(inner, outer)
	ids := map[string]string{vswitch.PortIDKey: string(id), "attached-mac": mac}
	w.Rows.Ports = append(w.Rows.Ports,
		vswitch.PortSpec{Bridge: w.pass.Integration.Name, Name: inner, Type: "patch", Options: map[string]string{"peer": outer}, ExternalIDs: ids, Dead: true},
		vswitch.PortSpec{Bridge: bridge, Name: outer, Type: "patch", Options: map[string]string{"peer": inner}, ExternalIDs: ids, VLAN: vlan})
	if patch := w.pass.State.Interfaces[outer]; patch.Bridge == bridge && model.SegmentID(patch.Port.Tag) == vlan && vm.Port.Tag == 0 {
		w.entrances[id] = vswitch.Entrance{Interface: vm, VLAN: vlan}
	}
	return true
}

func (w *wiring) connectSubports(vm vswitch.Interface, trunk *model.Trunk) model.TrunkState {
	state, plugged := model.TrunkActive, []model.PortID{}
	var vlans set.Of[model.SegmentID]
	for _, subport := range trunk.Subports {
		// Without a tag of its own, a subport would get the frames of others.
		switch first, last := model.NetworkVLAN.IDRange(); {
		case subport.VLAN < first || subport.VLAN > last || vlans.Has(subport.VLAN):
			w.pass.Log(slog.LevelError, "cannot plug a subport: its VLAN is taken, or not between 1 and 4094",
				slog.Any("trunk", trunk.ID), slog.Any("port", subport.Port), slog.Any("vlan", subport.VLAN))
			state = model.TrunkDegraded
		case w.connect(vm, subportInner, subportOuter, subport.Port, subport.MAC.String(), subport.VLAN):
			vlans.Add(subport.VLAN)
			plugged = append(plugged, subport.Port)
		default:
			state = model.TrunkDegraded
		}
	}
	w.Rows.Labels[vm.Name] = labels(vm, trunk.ID, plugged)
	return state
}

// labels notes a trunk on the VM's interface, which is what the stock agent cleans up by when the VM goes.
func labels(vm vswitch.Interface, trunk model.TrunkID, subports []model.PortID) map[string]string {
	list := []byte(vm.ExternalIDs["subport_ids"])
	var noted []model.PortID
	err := json.Unmarshal(list, &noted)
	slices.Sort(noted)
	slices.Sort(subports)
	if err != nil || !slices.Equal(noted, subports) {
		list, _ = json.Marshal(subports) // Strings always can be encoded.
	}
	return map[string]string{"bridge_name": vm.Bridge, "trunk_id": string(trunk), "subport_ids": string(list)}
}

// sweep removes the patch ports that nothing claims, and then the bridges that have been empty for long.
func (w *wiring) sweep(names set.Of[string], emptySince map[string]time.Time) {
	interfaces := w.pass.State.Interfaces
	for name := range names {
		if iface := interfaces[name]; w.unknown.Has(iface.Bridge) && strings.HasPrefix(name, subportOuter) && !w.claimed.Has(name) {
			w.claimed.Add(name, iface.Options["peer"])
		}
	}
	for _, name := range set.Sorted(names) {
		if isPatch(interfaces[name]) && !w.claimed.Has(name) {
			w.Rows.RemovedPorts = append(w.Rows.RemovedPorts, name)
		}
	}
	for bridge, since := range emptySince {
		if len(w.Rows.RemovedPorts) == 0 && w.pass.Now.Sub(since) > emptyLifetime {
			w.pass.Log(slog.LevelInfo, "deleting a trunk's bridge that has no VM", slog.String("bridge", bridge))
			w.Rows.RemovedBridges = append(w.Rows.RemovedBridges, bridge)
		}
	}
}
