// Package metadatapath leads the requests of the node's VMs for metadata to a haproxy on the node, which signs them and
// passes them to Nova. Package applier keeps that proxy and its device.
//
// The proxy knows a port only by its alias: an address that the flows give to the port's packets, and to no others.
package metadatapath

import (
	"log/slog"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// Device is the proxy's port on the metadata bridge.
const Device = "tap-meta"

// Extension is the metadata_path extension.
type Extension struct {
	Settings *model.MetadataPathSettings
	// Guests has the ports that are served. Changed is set when the proxy's configuration may have, and the applier clears it.
	Guests  map[model.PortID]Guest
	Changed bool

	aliases aliases
	// waiting has the guests that have no alias yet, and admitted those that have got one since the last call of Shared.
	waiting  map[model.PortID]Guest
	admitted set.Of[model.PortID]
	compiler flows.MetadataPath
}

// Guest is a port that is served.
type Guest struct {
	flows.Port
	// Address is the one that it may ask from.
	Address netip.Addr
	Alias   flows.Alias
}

// New returns an extension that knows of no port.
func New(settings *model.MetadataPathSettings) *Extension {
	return &Extension{Settings: settings, Guests: map[model.PortID]Guest{}, Changed: true, aliases: newAliases(settings), waiting: map[model.PortID]Guest{}}
}

// Diverts returns the metadata address.
func (*Extension) Diverts() []netip.Addr { return []netip.Addr{model.MetadataIPv4} }

// plainID matches what means nothing special to haproxy or in a header. A tenant can set device_id to any text.
var plainID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.:@-]{0,254}$`)

// Devices asks for the proxy's port, and gives the guests their aliases.
func (e *Extension) Devices(pass *plan.Pass) *plan.Devices {
	for _, p := range pass.Ports {
		former, known := e.Guests[p.ID]
		guest, wanted := guestAt(pass, p)
		guest.Alias = former.Alias
		if known && !wanted {
			e.aliases.release(former.Alias, pass.Now)
		}
		e.Changed = e.Changed || known && (!wanted || guest.Instance != former.Instance)
		set.Store(e.Guests, p.ID, guest, wanted && known)
		set.Store(e.waiting, p.ID, guest, wanted && !known)
	}
	e.giveAliases(pass)

	bridge := pass.State.Settings.BridgeMappings[model.MetadataPhysicalNetwork]
	if _, touched := pass.Changed.Interfaces[Device]; !touched && !pass.Changed.Config || pass.State.Bridges[bridge].Name == "" {
		return nil
	}
	return &plan.Devices{Purpose: "make the metadata proxy's port", Rows: vswitch.Rows{Ports: []vswitch.PortSpec{{
		Bridge: bridge, Name: Device, Type: "internal", VLAN: e.Settings.VLAN, Config: map[string]string{"tag": strconv.Itoa(int(e.Settings.VLAN))},
		ExternalIDs: map[string]string{"iface-status": "active", "attached-mac": flows.MetadataProxyMAC.String()},
	}}}}
}

// guestAt returns a guest without an alias. Like the stock agent, it serves one IPv4 address of each port.
func guestAt(pass *plan.Pass, p plan.Port) (_ Guest, wanted bool) {
	if !p.IsWired() || p.Wired.Instance.ID == "" {
		return Guest{}, false
	}
	if !plainID.MatchString(p.Wired.Instance.ID) || !plainID.MatchString(p.Wired.Instance.Project) {
		pass.Log(slog.LevelWarn, "a port gets no metadata from this node, because its device_id or project_id is not an ID", slog.Any("port", p.ID))
		return Guest{}, false
	}
	first := slices.IndexFunc(p.Wired.IPs, netip.Addr.Is4)
	if first < 0 {
		return Guest{}, false
	}
	return Guest{Port: p.Wired, Address: p.Wired.IPs[first]}, true
}

// giveAliases lets all keep what an earlier agent has recorded, before any gets a new one.
func (e *Extension) giveAliases(pass *plan.Pass) {
	admit := func(id model.PortID, alias flows.Alias) {
		guest := e.waiting[id]
		guest.Alias = alias
		e.Guests[id], e.Changed = guest, true
		e.admitted.Add(id)
		delete(e.waiting, id)
	}
	for _, p := range pass.Ports {
		if _, waits := e.waiting[p.ID]; waits {
			if alias, found := e.aliases.adopt(p.ID, p.Device.Port.OtherConfig, pass.Now); found {
				admit(p.ID, alias)
			}
		}
	}
	for _, id := range set.Sorted(e.waiting) {
		alias, found := e.aliases.allocate(id, pass.Now)
		if !found {
			break
		}
		admit(id, alias)
	}
	for _, p := range pass.Ports {
		if _, waits := e.waiting[p.ID]; waits {
			pass.Log(slog.LevelError, "a port gets no metadata from this node until [metadata] provider_cidr has a free address", slog.Any("port", p.ID))
		}
	}
}

// Shared returns the flows of the metadata bridge.
func (e *Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	bridge := pass.Outer[slices.IndexFunc(pass.Outer, func(b *plan.Bridge) bool { return b.PhysicalNetwork == model.MetadataPhysicalNetwork })]
	compiler := flows.MetadataPath{Inner: bridge.Inner.OFPort, Outer: bridge.Outer.OFPort, Proxy: e.Settings.Proxy()}
	if device := pass.State.Interfaces[Device]; device.Bridge == bridge.Name {
		compiler.Device = device.OFPort
	}
	if compiler.Inner == 0 || compiler.Outer == 0 || compiler.Device == 0 {
		compiler = flows.MetadataPath{}
	}
	shared.Recompile, e.admitted = set.Sorted(e.admitted), nil
	if compiler != e.compiler {
		e.compiler, shared.Recompile = compiler, set.Sorted(e.Guests)
		base := plan.Grant{Bridge: bridge, Unit: "metadata"}
		if e.connected() {
			base.Flows = compiler.Base()
		}
		shared.Grants = append(shared.Grants, base)
	}
	changed := slices.Clone(shared.Recompile)
	for _, p := range pass.Ports {
		changed = append(changed, p.ID)
	}
	for _, id := range changed {
		grant := plan.Grant{Bridge: bridge, Unit: flows.Unit("metadata of " + id)}
		if guest, served := e.Guests[id]; served && e.connected() {
			grant.Flows = compiler.Translation(guest.Port, guest.Address, guest.Alias)
		}
		shared.Grants = append(shared.Grants, grant)
	}
	return shared
}

// connected reports whether all the ports on the way to the proxy have numbers.
func (e *Extension) connected() bool { return e.compiler != flows.MetadataPath{} }

// Port takes a port's requests before its firewall sees them. They leave by a device without hooks, and so earn no lease.
func (e *Extension) Port(_ *plan.Pass, p plan.Port) plan.Share {
	guest, served := e.Guests[p.ID]
	if !served || !e.connected() {
		return plan.Share{Verdict: model.Accelerate()}
	}
	return plan.Share{
		Flows: e.compiler.Integration(p.Wired, guest.Address), Uniform: true, Verdict: model.AccelerateExcept("requests for metadata"),
		PortConfig: map[string]string{addressKey: guest.Alias.Address.String(), macKey: guest.Alias.MAC.String()},
	}
}
