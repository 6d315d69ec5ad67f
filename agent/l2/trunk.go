package l2

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
)

// A trunk's VM is plugged into a bridge of its own, which os-vif makes and which switches by VLAN tag. The parent port
// and each subport are a pair of patch ports from there to the integration bridge, where they are ports like any other.
// The prefixes of their names are the stock agent's.
const (
	parentInner, parentOuter   = "tpi-", "tpt-"
	subportInner, subportOuter = "spi-", "spt-"
)

// emptyTrunkLifetime is how long a trunk's bridge may be without a VM. Nova makes the bridge first.
const emptyTrunkLifetime = time.Minute

// isTrunkPatch reports whether an interface is either end of a trunk's parent port or subport.
func isTrunkPatch(iface vswitch.Interface) bool {
	prefix := iface.Name[:min(len(iface.Name), len(parentInner))]
	return iface.Type == "patch" && slices.Contains([]string{parentInner, parentOuter, subportInner, subportOuter}, prefix)
}

// trunkPatchName cuts a UUID as the stock agent does. Names from a topology stay whole: they often begin alike, and a
// patch port is no kernel device.
func trunkPatchName(prefix string, id model.PortID) string {
	const uuidLength = 36
	name := prefix + string(id)
	if len(id) != uuidLength || strings.Count(string(id), "-") != 4 {
		return name
	}
	return name[:maxDeviceName]
}

// trunks plugs the ports of trunks into the integration bridge, and unplugs them.
type trunks struct {
	agent *Agent
	// interfaces has those of the trunks' bridges, and their patch ports on the integration bridge.
	interfaces map[string]vswitch.Interface
	due        bool
	// emptySince has the bridges that have no VM.
	emptySince map[string]time.Time
	// reported is what the source has been told since it last answered for each parent port.
	reported map[model.TrunkID]model.TrunkState
	err      error
}

// absorb takes in an interface that has changed. iface is zero if it has gone.
func (t *trunks) absorb(name string, iface vswitch.Interface) {
	old, was := t.interfaces[name]
	is := t.onTrunkBridge(iface) || iface.Bridge == t.agent.integration.name && isTrunkPatch(iface)
	if t.interfaces == nil {
		t.interfaces = map[string]vswitch.Interface{}
	}
	put(t.interfaces, name, iface, is)
	t.due = t.due || was || is
	// Which firewall filters a trunk's parent depends on how its VM is plugged.
	for _, id := range []model.PortID{old.PortID(), iface.PortID()} {
		if p := t.agent.ports[id]; p != nil && was != is && name == id.SwitchVeth() {
			t.agent.dirty.ports.add(p)
		}
	}
}

func (t *trunks) onTrunkBridge(iface vswitch.Interface) bool {
	programmed := func(b *bridge) bool { return b.name == iface.Bridge }
	return strings.HasPrefix(iface.Bridge, model.TrunkBridgePrefix) &&
		!programmed(t.agent.integration) && !slices.ContainsFunc(t.agent.outer, programmed)
}

// reconcile runs before the dirty ports are placed. A failure is kept in err, and holds up no other port.
func (t *trunks) reconcile(ctx context.Context) {
	a := t.agent
	if len(t.interfaces) > 0 {
		for p := range a.dirty.ports {
			if !isTrunkPatch(p.device) {
				continue
			}
			t.due = true
			if p.reported == 0 && p.answer != nil && p.answer.Trunk != nil {
				delete(t.reported, p.answer.Trunk.ID)
			}
		}
	}
	if !t.due && len(t.emptySince) == 0 {
		return
	}
	states, err := t.write(ctx)
	if t.err, t.due = err, err != nil; err != nil {
		return
	}
	a.absorb(a.db.TakeChanges())

	news := maps.Clone(states)
	maps.DeleteFunc(news, func(id model.TrunkID, state model.TrunkState) bool { return t.reported[id] == state })
	if t.reported = states; len(news) > 0 {
		a.source.Notify(model.SwitchEvent{Trunks: news})
	}
}

// preview stands in for reconcile where there is no source to tell.
func (t *trunks) preview(ctx context.Context) error {
	_, err := t.write(ctx)
	return err
}

// trunkPlan is one comparison of the trunks' patch ports with what they should be.
type trunkPlan struct {
	*trunks
	txn ovs.Txn
	// claimed has the names of the patch ports that are wanted.
	claimed set[string]
}

func (t *trunks) write(ctx context.Context) (map[model.TrunkID]model.TrunkState, error) {
	a, plan := t.agent, trunkPlan{trunks: t}
	states := map[model.TrunkID]model.TrunkState{}
	vms := t.vms()
	// unknown has the bridges whose subports stay as they are, because the source has not said what they should be.
	var unknown set[string]
	emptySince := map[string]time.Time{}
	for _, name := range slices.Sorted(maps.Keys(vms)) {
		vm := vms[name]
		if vm.PortID() == "" {
			emptySince[name] = cmp.Or(t.emptySince[name], time.Now())
			continue
		}
		if !plan.connect(name, parentInner, parentOuter, vm.PortID(), vm.ExternalIDs["attached-mac"]) {
			continue
		}
		switch p := a.ports[vm.PortID()]; {
		case p == nil || p.answer == nil:
			unknown.add(name)
		case p.answer.Trunk != nil:
			states[p.answer.Trunk.ID] = plan.connectSubports(vm, p.answer.Trunk)
		}
	}
	for name, iface := range t.interfaces {
		if unknown.has(iface.Bridge) && strings.HasPrefix(name, subportOuter) && !plan.claimed.has(name) {
			plan.claimed.add(name)
			plan.claimed.add(iface.Options["peer"])
		}
	}
	for name, iface := range t.interfaces {
		if isTrunkPatch(iface) && !plan.claimed.has(name) {
			plan.txn.DeletePort(iface)
		}
	}
	t.emptySince = emptySince
	if plan.txn.Empty() {
		for name, since := range emptySince {
			if time.Since(since) > emptyTrunkLifetime {
				a.log.Info("deleting a trunk's bridge that has no VM", "bridge", name)
				plan.txn.DeleteBridge(a.db, name)
			}
		}
	}
	return states, a.apply(ctx, "plug the ports of trunks", &plan.txn)
}

// vms returns the VM's interface on each trunk's bridge, or zero. Of several, it is the one with the highest number.
func (t *trunks) vms() map[string]vswitch.Interface {
	vms := map[string]vswitch.Interface{}
	for _, iface := range t.interfaces {
		if !t.onTrunkBridge(iface) {
			continue
		}
		vm := vms[iface.Bridge]
		if iface.PortID() != "" && !isTrunkPatch(iface) &&
			cmp.Or(cmp.Compare(iface.OFPort, vm.OFPort), cmp.Compare(iface.Name, vm.Name)) > 0 {
			vm = iface
		}
		vms[iface.Bridge] = vm
	}
	return vms
}

// connect leads a port from a trunk's bridge to the integration bridge, unless another has claimed the names.
func (p *trunkPlan) connect(bridge, innerPrefix, outerPrefix string, id model.PortID, mac string) bool {
	a := p.agent
	inner, outer := trunkPatchName(innerPrefix, id), trunkPatchName(outerPrefix, id)
	if p.claimed.has(inner) {
		a.log.Error("cannot plug a port of a trunk: another has the same patch port", "port", id, "bridge", bridge, "patch", inner)
		return false
	}
	ids := map[string]string{"iface-id": string(id), "attached-mac": mac}
	for _, spec := range []vswitch.PortSpec{
		{Bridge: a.integration.name, Name: inner, Options: map[string]string{"peer": outer}, Dead: true},
		{Bridge: bridge, Name: outer, Options: map[string]string{"peer": inner}},
	} {
		spec.Type, spec.ExternalIDs = "patch", ids
		p.claimed.add(spec.Name)
		have, exists := a.db.Interface(spec.Name)
		if exists && have.PortID() != id {
			// It is in another port's VLAN, so it must not be taken over as it is.
			p.txn.DeletePort(have)
			p.txn.AddPort(spec)
			continue
		}
		p.txn.EnsurePort(a.db, spec)
		if exists && have.ExternalIDs["attached-mac"] != mac {
			p.txn.SetExternalIDs(have, ids)
		}
	}
	return true
}

func (p *trunkPlan) connectSubports(vm vswitch.Interface, trunk *model.Trunk) model.TrunkState {
	a, state := p.agent, model.TrunkActive
	plugged := []model.PortID{}
	var vlans set[model.SegmentID]
	for _, subport := range trunk.Subports {
		// Without a tag of its own, a subport would get the frames of others.
		if subport.VLAN == 0 || subport.VLAN > maxProviderVLAN || vlans.has(subport.VLAN) {
			a.log.Error(fmt.Sprintf("cannot plug a subport: its VLAN is taken, or not between 1 and %d", maxProviderVLAN),
				"trunk", trunk.ID, "port", subport.Port, "vlan", subport.VLAN)
			state = model.TrunkDegraded
			continue
		}
		if !p.connect(vm.Bridge, subportInner, subportOuter, subport.Port, subport.MAC.String()) {
			state = model.TrunkDegraded
			continue
		}
		vlans.add(subport.VLAN)
		plugged = append(plugged, subport.Port)
		name := trunkPatchName(subportOuter, subport.Port)
		have := p.interfaces[name]
		if have.Bridge != vm.Bridge || have.PortID() != subport.Port || model.SegmentID(have.Port.Tag) != subport.VLAN || !have.Port.Access {
			p.txn.SetTag(vm.Bridge, name, subport.VLAN)
		}
	}
	p.describe(vm, trunk.ID, plugged)
	return state
}

// describe notes a trunk on the VM's interface, which is what the stock agent cleans up by when the VM goes.
func (p *trunkPlan) describe(vm vswitch.Interface, trunk model.TrunkID, subports []model.PortID) {
	var noted []model.PortID
	err := json.Unmarshal([]byte(vm.ExternalIDs["subport_ids"]), &noted)
	slices.Sort(noted)
	slices.Sort(subports)
	if err == nil && slices.Equal(noted, subports) && vm.ExternalIDs["trunk_id"] == string(trunk) && vm.ExternalIDs["bridge_name"] == vm.Bridge {
		return
	}
	list, _ := json.Marshal(subports) // Strings always can be encoded.
	p.txn.SetExternalIDs(vm, map[string]string{"bridge_name": vm.Bridge, "trunk_id": string(trunk), "subport_ids": string(list)})
}
