package plan

import (
	"log/slog"
	"net/netip"
	"time"

	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/flows"
)

// Extension adds one feature to the plan. It does no I/O. It may also be an Admitter, a Diverter, a
// DeviceExtension or a SharedExtension.
type Extension interface {
	// Port returns the feature's share of a wired port's plan. It is called again whenever the port changes.
	Port(*Pass, Port) Share
}

// Share is what an extension adds for one port. Any change to it suspends the port's fast path until the change is in
// force, except for an addition to Grants.
type Share struct {
	// Flows go on the integration bridge, and OuterFlows on the bridge that carries the port's segment.
	Flows, OuterFlows []flows.Flow
	// Uniform says that those flows treat all TCP and UDP between two MACs alike. Unless every share with such flows
	// says so, each connection of the port has to be seen to pass OVS before it is accelerated.
	Uniform bool
	// Grants go on the integration bridge too. Adding one must take nothing from any packet that passes without it.
	Grants []flows.Flow
	// Rules are the firewall's, by which the fast path may open connections. Grants must allow all that they do.
	Rules *policy.Port
	// NotOpening says why Rules lack some of what the firewall allows.
	NotOpening string
	// PortConfig has keys for the other_config of the port's row.
	PortConfig map[string]string
	// Zone is the conntrack zone in which the extension tracks the port's connections, if it does.
	Zone model.Zone
	// Trunk is set if the port's packets come by a trunk's bridge.
	Trunk vswitch.Entrance
	// Verdict says whether the fast path reproduces what the extension does to the port. The zero value says no.
	Verdict model.Verdict
}

// Admitter is an extension that can keep a port from being wired.
type Admitter interface {
	// Admit reserves what a port needs, or says why it must not be wired. A refused port is tried again later.
	Admit(*Pass, state.Port) error
}

// Diverter is an extension whose flows take what a port sends to certain addresses off its usual way. Its shares may be
// Uniform all the same. The addresses are left out of the rules and address sets by which connections open in the fast
// path, and a port with such flows that has no rules opens none.
type Diverter interface {
	// Diverts is called once.
	Diverts() []netip.Addr
}

// DeviceExtension is an extension that takes part in the first phase.
type DeviceExtension interface {
	// Devices returns all the devices that the extension needs, or nil if nothing has changed since the last call.
	Devices(*Pass) *Devices
}

// Devices are rows that have to exist before flows can name them.
type Devices struct {
	// Purpose begins the error if they cannot be written.
	Purpose string
	Rows    vswitch.Rows
	// Trunks is what the source is told once they are written.
	Trunks map[model.TrunkID]model.TrunkState
}

// SharedExtension is an extension with a share that belongs to no single port.
type SharedExtension interface {
	// Shared begins the second phase, and returns what has changed.
	Shared(*Pass) Shared
}

// Shared is a change to an extension's share of the whole node.
type Shared struct {
	Grants []Grant
	// Recompile has further ports whose shares have changed.
	Recompile []model.PortID
	// Narrowed has the ports that lose a permission which the extension keeps outside Open vSwitch.
	Narrowed []model.PortID
}

// Grant replaces a unit of flows that only ever allow. Its users are suspended if it loses any.
type Grant struct {
	Bridge *Bridge
	Unit   flows.Unit
	Flows  []flows.Flow
	Users  []model.PortID
}

// Pass is what an extension sees. It must change nothing in it.
type Pass struct {
	State *state.State
	// Changed is what has changed in State since the last pass that the extension saw to its end.
	Changed state.Changes
	Now     time.Time
	// Ports has those that are planned anew, sorted, whether or not they are wired or still plugged.
	Ports []Port

	Compiler    flows.Integration
	Integration *Bridge
	// Outer has the physical bridges and the tunnel bridge. Repatched says that one has new patch ports.
	Outer     []*Bridge
	Repatched bool

	notes []Note
}

// Note is a line for the log.
type Note struct {
	Level   slog.Level
	Message string
	Attrs   []slog.Attr
}

// Log has a line logged after the pass.
func (p *Pass) Log(level slog.Level, message string, attrs ...slog.Attr) {
	p.notes = append(p.notes, Note{level, message, attrs})
}
