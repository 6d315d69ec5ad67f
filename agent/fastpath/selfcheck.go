package fastpath

import (
	"context"
	"fmt"
	"time"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
	"shunt/maps"
)

// selfCheckTimeout keeps a busy ovs-vswitchd from holding up the agent.
const selfCheckTimeout = time.Second

// selfCheck asks OVS about the newest connection of one network, and stops all opening if its rules would not have
// allowed it. That means that the maps or the flows are wrong. OVS does not have the hybrid firewall's rules.
func (s *Switch) selfCheck(ctx context.Context) {
	w := s.written
	if w.keeper == nil || w.disagreement != "" || s.isHybrid() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, selfCheckTimeout)
	defer cancel()
	for _, n := range w.networks { // The order of a map makes the choice.
		for _, c := range w.keeper.Table().Sample(n.zone) {
			if c.Zone != n.zone || c.Tuple == n.checked {
				continue
			}
			n.checked = c.Tuple
			s.checkConnection(ctx, n, c)
			return
		}
	}
}

// checkConnection asks only about a port that has allowed the connection under the rules that it has now.
func (s *Switch) checkConnection(ctx context.Context, n *writtenNetwork, c maps.Opened) {
	w, first := s.written, policy.Packet{Protocol: c.Protocol, Source: c.Source, Destination: c.Destination}
	for id, p := range n.ports {
		for end, direction := range []model.Direction{model.Egress, model.Ingress} {
			if !p.live || p.Zone == 0 || c.Generations[end] != w.maps.Generation(p.Device.Slot) {
				continue
			}
			probe := flows.ProbeRules(s.ports[id].Device.OFPort, direction, first)
			allowed, err := s.config.Switchd.RulesAllow(ctx, s.config.Settings.OVS.IntegrationBridge, probe)
			if err != nil {
				s.log.Debug("cannot check an opened connection", "error", err)
			} else if !allowed {
				w.disagreement = fmt.Sprintf("the self-check found that port %s let a connection open from %s to %s, which OVS refuses", id, c.Source, c.Destination)
				s.log.Error("no more connections open in the fast path", "reason", w.disagreement)
				w.keeper.Veto(w.disagreement)
				s.status.countDisagreement()
			}
		}
	}
}
