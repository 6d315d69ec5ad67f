package fastpath

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	stdmaps "maps"
	"os"
	"slices"

	"shunt/agent/fastpath/opening"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
	"shunt/flows"
	"shunt/loader"
	"shunt/maps"
)

// HintFor returns the mark by which the programs and the flows speak of opened connections, or zero where none open.
// It is the same until the node reboots, and nothing else on the node can be expected to set it.
func HintFor(settings model.SwitchSettings, fastPath model.FastPathSettings) model.Hint {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if !fastPath.Enabled || openingReason(settings) != "" || err != nil {
		return 0
	}
	// kube-proxy masquerades or drops a packet that has one of these bits.
	const kubeProxyBits = 0xc000
	sum := sha256.Sum256(boot)
	return model.Hint(binary.BigEndian.Uint32(sum[:]))&^(model.HintRoles|kubeProxyBits) | 1<<31
}

// openingReason says why a node's settings let no connection open in the fast path, if they do not.
func openingReason(settings model.SwitchSettings) string {
	switch {
	case settings.OVS.Datapath != model.KernelDatapath:
		return "the userspace datapath's conntrack cannot be written"
	// The rules for a remote group then leave out a port's own addresses, which the maps do not.
	case settings.Firewall == model.HybridFirewall && settings.NoIPSets:
		return "the hybrid firewall has enable_ipset = false"
	case settings.MaxConnections != 0:
		return "only OVS enforces [shunt] max_network_connections"
	default:
		return ""
	}
}

// SetAddressSet takes note of the members of an address set. Nil is none.
func (s *Switch) SetAddressSet(id model.AddressSetID, members []model.Member) {
	if s.config.Settings.Hint != 0 {
		set.Store(s.addressSets, id, members, members != nil)
		s.dirtySets[id] = true
	}
}

// SetCookies takes note of the cookie that the agent's flows have on each bridge.
func (s *Switch) SetCookies(cookies map[string]flows.Cookie) {
	if w := s.written; w != nil && w.keeper != nil && !stdmaps.Equal(cookies, s.cookies) {
		w.disagreement = "" // The flows that OVS was asked about have been replaced.
		w.keeper.SetCookies(s.withTrunkBridges(cookies))
	}
	s.cookies = cookies
}

// withTrunkBridges adds the bridges that accelerated packets would cross, and on which the agent has no flows.
func (s *Switch) withTrunkBridges(cookies map[string]flows.Cookie) map[string]flows.Cookie {
	if cookies == nil {
		return nil
	}
	all := stdmaps.Clone(cookies)
	for bridge := range s.trunkBridges {
		all[bridge] = ovs.DefaultFlowOnly
	}
	return all
}

func (s *Switch) updateAddressSets() error {
	for id := range s.dirtySets {
		err := s.written.maps.SetMembers(id, s.addressSets[id])
		if err != nil && !s.shortOfRoom(fmt.Sprintf("new connections with the members of %s", id), err) {
			return err
		}
	}
	clear(s.dirtySets)
	return nil
}

// addPolicy writes the rules of a port whose connections may open. Without room for them, it returns nil.
func (s *Switch) addPolicy(p Port) (*loader.Policy, error) {
	compiled, what := maps.CompilePolicy(p.Rules), fmt.Sprintf("new connections of port %s", p.ID)
	if compiled.Truncated {
		s.shortOfRoom("some "+what, fmt.Errorf("%w for so many remote groups on one service", loader.ErrNoRoom))
	}
	added, err := s.written.maps.AddPolicy(compiled, s.addressSets)
	if s.shortOfRoom(what, err) {
		return nil, nil
	}
	return added, err
}

// keepsItsInput reports whether a port that is suspended goes on as it is, as far as its connections are concerned.
func keepsItsInput(entry *writtenPort, now Port) bool {
	return now.Port != nil && now.Verdict.Granted() && now.Network == entry.network && now.Segment == entry.Segment &&
		now.entrance().Same(entry.entrance) && slices.Equal(now.Sources(), entry.Sources())
}

func (s *Switch) isHybrid() bool { return s.config.Settings.Firewall == model.HybridFirewall }

// releaseForHybrid comes before iptables is changed. The hybrid firewall revokes a connection by a mark in conntrack,
// and believes hints about a port's addresses, so the table must have no connection from before the port had them.
func (s *Switch) releaseForHybrid(narrowed []model.PortID) (err error) {
	w := s.written
	if w.keeper == nil || !s.isHybrid() {
		return nil
	}
	for _, id := range narrowed {
		if entry := w.ports[id]; entry != nil && entry.Zone != 0 {
			err = errors.Join(err, s.release(w.networks[entry.network]))
		}
	}
	for id := range s.dirtyPorts {
		p, entry := s.ports[id], w.ports[id]
		if p.Zone != 0 && w.networks[p.Network] != nil && (entry == nil || entry.network != p.Network || entry.Zone != p.Zone || !slices.Equal(entry.IPs, p.IPs)) {
			err = errors.Join(err, s.release(w.networks[p.Network]))
		}
	}
	return err
}

// release gives conntrack the connections of a network, before one of its inputs stops giving hints or one of its
// addresses changes hands.
func (s *Switch) release(n *writtenNetwork) error {
	w := s.written
	if w.keeper == nil || n.zone == 0 || n.inputs == nil {
		return nil
	}
	n.inputs, w.unsettled = nil, true
	return w.keeper.Release(n.zone)
}

// releaseAll is release for every network, when hooks may have missed packets or may be about to.
func (s *Switch) releaseAll() error {
	w := s.written
	if w.keeper == nil {
		return nil
	}
	w.unsettled = true
	return w.keeper.ReleaseAll()
}

// distrustAll has conntrack read again once the hooks are in place. They may have been detached for a moment.
func (s *Switch) distrustAll() {
	w := s.written
	for _, n := range w.networks {
		if n.zone != 0 {
			w.keeper.Unsettle(n.zone)
			w.unsettled = true
		}
	}
}

// updateZone comes before a network's entries are written.
func (s *Switch) updateZone(n *writtenNetwork, network maps.Network) error {
	w := s.written
	if w.keeper == nil {
		return nil
	}
	inputs, detour := map[*maps.Attachment]bool{}, false
	if network.Exit != nil {
		inputs[network.Exit] = true
	}
	for _, p := range network.Ports {
		if p.Device != nil {
			inputs[p.Device] = true
		} else {
			detour = detour || p.BelongsToRouter() || len(p.AddressPairs) > 0 || !p.PortSecurity && !p.NetworkOwned()
		}
	}
	portZones := maps.CompilePortZones(network)
	lost := n.zone != network.Zone || !stdmaps.Equal(n.portZones, portZones)
	for input := range n.inputs {
		lost = lost || !inputs[input]
	}
	if lost {
		if err := s.release(n); err != nil {
			return err
		}
	}
	if network.Zone != 0 {
		w.keeper.Table().SetDetour(network.Zone, detour)
		if len(inputs) != len(n.inputs) {
			w.keeper.Unsettle(network.Zone)
			w.unsettled = true
		}
	}
	n.zone, n.inputs, n.portZones = network.Zone, inputs, portZones
	return nil
}

// settleZones follows a write that has left every hook in place.
func (s *Switch) settleZones() {
	w := s.written
	if w.keeper == nil {
		return
	}
	w.keeper.SetCookies(s.withTrunkBridges(s.cookies))
	w.keeper.Veto(s.veto())
	if !w.unsettled || w.hooks.killSwitch.Mode != loader.On {
		return
	}
	w.unsettled = false
	for _, n := range w.networks {
		own := opening.Tracked{}
		for _, p := range n.ports {
			for _, source := range p.Sources() {
				if p.Device != nil && p.Zone != 0 {
					own[p.Zone] = append(own[p.Zone], source.Prefix)
				}
			}
		}
		if n.zone != 0 && len(n.inputs) > 0 {
			w.keeper.Settle(n.zone, own)
		}
	}
}

func (s *Switch) veto() string {
	w := s.written
	for device := range w.node.devices {
		if w.hooks.refused[device] != "" {
			return "a device that leads to other nodes has no hooks"
		}
	}
	return w.disagreement
}

// stopOpening gives conntrack every connection.
func (s *Switch) stopOpening() {
	if s.written == nil || s.written.keeper == nil {
		return
	}
	s.status.setKeeper(nil)
	if err := s.written.keeper.Close(); err != nil {
		s.log.Error("some connections still depend on the fast path", "error", errors.Join(err, errHandOverByHand))
	}
	s.written.keeper = nil
}

var errHandOverByHand = errors.New(`run "shunt fastpath hand-over" before another agent starts`)
