package l2

import (
	"cmp"
	"context"
	"crypto/sha1"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

var errNoBridge = errors.New("does not exist")

const (
	// innerPatchPrefix and outerPatchPrefix begin the names of the patch ports to a physical bridge.
	innerPatchPrefix = "int-"
	outerPatchPrefix = "phy-"
	// noPeer is the peer of a patch port that is not connected yet.
	noPeer = "nonexistent-peer"
	// maxDeviceName is the kernel's limit on the length of a device's name.
	maxDeviceName = 15

	baseUnit flows.Unit = "base"
)

// bridge is an OVS bridge that the agent programs.
type bridge struct {
	name string
	// physicalNetwork is set for the bridges of bridge_mappings, which the operator creates.
	physicalNetwork string
	missing         bool
	// err is why the bridge cannot be written in this pass.
	err error
	// inner is the patch port on the integration bridge that leads here, and outer its peer.
	inner, outer patch
	flowState
}

type patch struct {
	name   string
	ofport model.OFPort
}

func (a *Agent) declareBridges() {
	a.integration = newBridge(a.settings.OVS.IntegrationBridge, "", "")
	a.integration.table.Set(baseUnit, a.compiler.Base())
	a.physical = map[string]*bridge{}
	for _, physicalNetwork := range slices.Sorted(maps.Keys(a.settings.BridgeMappings)) {
		name := a.settings.BridgeMappings[physicalNetwork]
		b := newBridge(name, patchName(innerPatchPrefix, name), patchName(outerPatchPrefix, name))
		b.physicalNetwork = physicalNetwork
		a.physical[physicalNetwork] = b
		a.outer = append(a.outer, b)
	}
	if t := a.settings.Tunnels; len(t.Types) > 0 {
		a.tunnel = newBridge(t.Bridge, t.IntegrationPatch, t.TunnelPatch)
		a.outer = append(a.outer, a.tunnel)
	}
}

func newBridge(name, inner, outer string) *bridge {
	return &bridge{name: name, inner: patch{name: inner}, outer: patch{name: outer}, flowState: flowState{stale: true}}
}

// patchName shortens a name that is too long as the stock agent does, so that either finds the other's ports.
func patchName(prefix, bridge string) string {
	name := prefix + bridge
	if len(name) <= maxDeviceName {
		return name
	}
	sum := sha1.Sum([]byte(bridge))
	suffix := hex.EncodeToString(sum[:3])
	return name[:maxDeviceName-len(suffix)] + suffix
}

// presentBridges returns every bridge that is not missing, the integration bridge first.
func (a *Agent) presentBridges() []*bridge {
	return slices.DeleteFunc(append([]*bridge{a.integration}, a.outer...), func(b *bridge) bool { return b.missing })
}

func (a *Agent) missingBridges() error {
	var err error
	for _, b := range a.outer {
		if b.missing {
			err = errors.Join(err, fmt.Errorf("bridge %s of physical network %s %w; create it or correct bridge_mappings",
				b.name, b.physicalNetwork, errNoBridge))
		}
	}
	return err
}

// ensureBridges makes the bridges and their patch ports exist. New patch ports start unconnected.
func (a *Agent) ensureBridges(ctx context.Context) error {
	for _, b := range a.physical {
		_, exists := a.db.Bridge(b.name)
		b.missing, b.stale = !exists, b.stale || !exists
	}
	if err := a.missingBridges(); err != nil && !a.started {
		return err
	}
	var txn ovs.Txn
	for _, b := range a.presentBridges() {
		txn.EnsureBridge(a.db, a.bridgeSpec(b))
		if b != a.integration {
			a.ensurePatches(&txn, b, a.patched(b))
		}
	}
	if !txn.Empty() {
		a.invalidateBridges()
		if err := a.db.Apply(ctx, &txn); err != nil {
			return fmt.Errorf("set up the bridges: %w", err)
		}
	}
	for _, b := range a.presentBridges()[1:] {
		b.err = a.readPatches(b)
		b.stale = b.stale || b.err != nil
	}
	return nil
}

func (a *Agent) bridgeSpec(b *bridge) vswitch.BridgeSpec {
	s := a.settings
	spec := vswitch.BridgeSpec{Name: b.name, Datapath: s.OVS.Datapath, Controller: s.Controller, MACTableSize: s.MACTableSize}
	if b == a.integration {
		spec.IGMP = &s.IGMP
	}
	return spec
}

func (a *Agent) patched(b *bridge) bool {
	inner, _ := a.db.Interface(b.inner.name)
	outer, _ := a.db.Interface(b.outer.name)
	return inner.Options["peer"] == b.outer.name && outer.Options["peer"] == b.inner.name
}

func (a *Agent) ensurePatches(txn *ovs.Txn, b *bridge, connected bool) {
	ensure := func(bridge, name, peer string) {
		if !connected {
			peer = noPeer
		}
		txn.EnsurePort(a.db, vswitch.PortSpec{Bridge: bridge, Name: name, Type: "patch", Options: map[string]string{"peer": peer}})
	}
	ensure(a.integration.name, b.inner.name, b.outer.name)
	ensure(b.name, b.outer.name, b.inner.name)
}

// readPatches recompiles what names a bridge's patch ports, if their numbers have changed.
func (a *Agent) readPatches(b *bridge) error {
	inner, _ := a.db.Interface(b.inner.name)
	outer, _ := a.db.Interface(b.outer.name)
	if inner.OFPort != b.inner.ofport || outer.OFPort != b.outer.ofport {
		b.inner.ofport, b.outer.ofport = inner.OFPort, outer.OFPort
		a.compileBase(b)
		a.markNetworksOf(b)
	}
	if inner.OFPort == 0 || outer.OFPort == 0 {
		return fmt.Errorf("patch ports %s and %s: %s", b.inner.name, b.outer.name,
			cmp.Or(inner.Error, outer.Error, "no OpenFlow port yet"))
	}
	return nil
}

// outerCompiler is what the compilers of the tunnel bridge and of a physical one have in common.
type outerCompiler interface {
	Base() []flows.Flow
	DVRMACs(model.DVRMACs) []flows.Flow
}

// compileBase compiles the flows of a tunnel or physical bridge that belong to no network.
func (a *Agent) compileBase(b *bridge) {
	if b.outer.ofport == 0 {
		return
	}
	var compiler outerCompiler = a.physicalCompiler(b)
	if b == a.tunnel {
		compiler = a.tunnelCompiler()
	}
	b.table.Set(baseUnit, compiler.Base())
	if macs := a.desired.dvrMACs; macs != nil {
		b.table.Set(dvrUnit, compiler.DVRMACs(*macs))
	}
}

func integrationCompiler(s model.SwitchSettings) flows.Integration {
	return flows.Integration{
		Firewall: s.Firewall, EtherTypes: s.PermittedEtherTypes, EgressDirect: s.EgressDirect, Distributed: s.DistributedRouting,
		Userspace: s.OVS.Datapath != model.KernelDatapath,
	}
}

func (a *Agent) physicalCompiler(b *bridge) flows.Physical {
	return flows.Physical{Patch: b.outer.ofport, Distributed: a.settings.DistributedRouting}
}

// connectPatches joins two bridges once both have our flows. Flows that do not know of a patch port would let
// provider tags and local VLANs mix.
func (a *Agent) connectPatches(ctx context.Context) error {
	var txn ovs.Txn
	for _, b := range a.outer {
		if b.current() && a.integration.current() {
			a.ensurePatches(&txn, b, true)
			a.ensurePatchFloods(&txn, b)
		}
	}
	return a.apply(ctx, "connect the patch ports", &txn)
}

func (a *Agent) apply(ctx context.Context, purpose string, txn *ovs.Txn) error {
	if txn.Empty() {
		return nil
	}
	if err := a.db.Apply(ctx, txn); err != nil {
		return fmt.Errorf("%s: %w", purpose, err)
	}
	return nil
}
