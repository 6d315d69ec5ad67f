package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// scopeMark stands for an address scope in the upper half of a packet's mark.
type scopeMark uint32

const (
	unscopedMark scopeMark = 1024 << 16
	markStep     scopeMark = 1 << 16

	scopeRule = "-i %s -j MARK --set-xmark %s"
)

func (m scopeMark) String() string { return fmt.Sprintf("%#x/0xffff0000", uint32(m)) }

// scopedDevice is a device that has addresses of the family being compiled.
type scopedDevice struct {
	name     string
	scope    model.AddressScope
	external bool
}

func scopedDevices(r *model.Router, role Role, family model.Family) []scopedDevice {
	var devices []scopedDevice
	add := func(port *model.RouterPort, name string, external bool) {
		if slices.ContainsFunc(port.Addresses, func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) == family }) {
			devices = append(devices, scopedDevice{name, port.Scope(family), external})
		}
	}
	for _, port := range r.Interfaces {
		add(&port, port.InterfaceDevice(), false)
	}
	for _, port := range r.SNATPorts {
		add(&port, port.SNATDevice(), false)
	}
	switch {
	case r.Gateway == nil:
	case role == Distributed:
		add(&r.Gateway.RouterPort, r.ID.ToFloatingDevice(), true)
	default:
		add(&r.Gateway.RouterPort, r.Gateway.Device(), true)
	}
	return devices
}

// scopeMarks hands out a mark to each address scope.
type scopeMarks struct {
	byScope map[model.AddressScope]scopeMark
	highest scopeMark
}

// inheritMarks lets each scope keep the mark that its devices have now. Conntrack entries carry that mark, so a new
// numbering would drop their packets, or let them into another scope.
func inheritMarks(devices []scopedDevice, have ruleset.Ruleset) *scopeMarks {
	marks := &scopeMarks{map[model.AddressScope]scopeMark{"": unscopedMark}, unscopedMark}
	held := map[string]scopeMark{}
	for _, rule := range have["mangle"].Rules(own + "scope") {
		var device string
		var mark scopeMark
		if _, err := fmt.Sscanf(rule, "-i %s -j MARK --set-xmark %v/0xffff0000", &device, &mark); err == nil {
			held[device] = mark
			marks.highest = max(marks.highest, mark)
		}
	}
	used := map[scopeMark]bool{unscopedMark: true}
	for _, device := range devices {
		if mark := held[device.name]; mark != 0 && !used[mark] && marks.byScope[device.scope] == 0 {
			marks.byScope[device.scope], used[mark] = mark, true
		}
	}
	return marks
}

func (m *scopeMarks) of(scope model.AddressScope) scopeMark {
	if m.byScope[scope] == 0 {
		m.highest += markStep
		m.byScope[scope] = m.highest
	}
	return m.byScope[scope]
}

// scopes keeps address scopes apart: a packet is marked by the device that it came in on, and leaves only through a
// device of that scope.
func (c *ruleCompiler) scopes() {
	c.add("mangle", "PREROUTING", "-j %s", c.chain("mangle", "scope"))
	c.add("mangle", "PREROUTING", "-m connmark ! --mark 0x0/0xffff0000 -j CONNMARK --restore-mark %s", scopeMasks)
	c.add("filter", "FORWARD", "-j %s", c.chain("filter", "scope"))
	for _, device := range c.devices {
		mark := c.marks.of(device.scope)
		c.add("mangle", "scope", scopeRule, device.name, mark)
		// SNAT is the way out of a scope.
		if !device.external || c.family != model.IPv4 || !c.router.Gateway.SNAT || c.Role == Distributed {
			c.add("filter", "scope", "-o %s -m mark ! --mark %s -j DROP", device.name, mark)
		}
	}
}

// floatingScopes lets a floating IP join two scopes.
func (c *ruleCompiler) floatingScopes() {
	c.add("mangle", "PREROUTING", "-j %s", c.chain("mangle", "floatingip"))
	c.add("mangle", "float-snat", saveScope)
	if c.router.Gateway == nil {
		return
	}
	external, crossed := c.router.Gateway.ScopeIPv4, false
	for _, floating := range c.router.FloatingIPs {
		if floating.FixedIP.IsValid() && floating.FixedScope != external {
			crossed = true
			c.add("mangle", "floatingip", "%s -j MARK --set-xmark %s", c.toFloatingIP(floating), c.marks.of(floating.FixedScope))
			c.add("mangle", "FORWARD", "-s %s/32 -j %sfloat-snat", floating.FixedIP, own)
		}
	}
	for _, device := range c.devices {
		if crossed && device.scope == external {
			c.add("mangle", "float-snat", "-o %s -j MARK --set-xmark %s", device.name, c.marks.of(external))
		}
	}
}

const (
	scopeMasks = "--nfmask 0xffff0000 --ctmask 0xffff0000"
	// saveScope has a connection remember the scope that it began in, so that its replies are let back.
	saveScope = "-m connmark --mark 0x0/0xffff0000 -j CONNMARK --save-mark " + scopeMasks
)
