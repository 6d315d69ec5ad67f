package loader

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
	"shunt/bpf"
)

// toServers is the port on which the servers of all crossings listen.
var toServers = policy.Match{Destination: policy.Selector{Ports: &model.PortRange{Min: 5001, Max: 5001}}}

// filterInterfaces gives both directions of the router's interfaces the same rules.
func (r *crossingRig) filterInterfaces(rules policy.Rules) {
	r.policy.Filters = nil
	for _, port := range r.routerRig.router.Interfaces {
		for _, leaving := range []bool{false, true} {
			r.policy.Filters = append(r.policy.Filters, policy.Filter{Device: port.InterfaceDevice(), Leaving: leaving, Rules: rules})
		}
	}
}

// addFirewall lets only clients open connections. It drops any answer that conntrack takes for new or finds invalid.
func (r *crossingRig) addFirewall() {
	r.filterInterfaces(policy.Rules{{Match: toServers, Action: policy.Allow}})
	r.shell(fmt.Sprintf(`for add in "iptables -A FORWARD" "ip6tables -A FORWARD"; do
		$add -m mark --mark %#x/0xffff -j ACCEPT
		$add -m state --state INVALID -j DROP
		$add -m state --state RELATED,ESTABLISHED -j ACCEPT
		$add -p tcp --dport 5001 -j ACCEPT
		$add -p udp --dport 5001 -j ACCEPT
		$add -j DROP
	done`, model.OpenedMark))
}

// withoutAndWithFirewall yields a suffix for the names of subtests.
func (r *crossingRig) withoutAndWithFirewall(yield func(string) bool) {
	if yield("") {
		r.addFirewall()
		yield(" behind a firewall")
	}
}

// crossingsOfBothVersions adds one over IPv6.
func (r *crossingRig) crossingsOfBothVersions() map[string][2]side {
	r.blue.Ports[1].IPs = []netip.Addr{blueVM.ip, blueVM.v6().ip}
	r.write(r.blue)
	all := r.crossings()
	sides := all["between subnets"]
	for i, s := range sides {
		sides[i].self, sides[i].other = s.self.v6(), s.other.v6()
	}
	all["over IPv6"] = sides
	return all
}

// takes says whether the input hook forwards a side's packet. The router does not get it.
func (r *crossingRig) takes(from side, p packet) bool {
	r.OpenFor(9 * time.Second)
	grant(&r.opening.RoutedUntil, 9*time.Second)
	return r.doorAt(from).forwards(r.t, p.bytes())
}

func deviceFacing(s side) string {
	return map[model.MAC]string{redGateway.mac: "qr-red", blueGateway.mac: "qr-blue", external.mac: "qg-public"}[s.other.mac]
}

// moved returns the prefix that stands to the address to as prefix does to from.
func moved(prefix netip.Prefix, from, to netip.Addr) netip.Prefix {
	if prefix.Addr().BitLen() != from.BitLen() {
		return prefix
	}
	address := prefix.Addr().AsSlice()
	for i := range address {
		address[i] ^= from.AsSlice()[i] ^ to.AsSlice()[i]
	}
	shifted, _ := netip.AddrFromSlice(address)
	return netip.PrefixFrom(shifted, prefix.Bits()).Masked()
}

type firewallTrial struct {
	// groups are those of the client's and the server's interface.
	groups  [2]*model.FirewallGroup
	packets []policy.Packet
	// padding is the number of rules that come first and match nothing.
	padding int
}

var firewallTrials = rapid.Custom(func(t *rapid.T) firewallTrial {
	trial := firewallTrial{packets: policytest.Packets(t), padding: rapid.SampledFrom([]int{0, 45, 94}).Draw(t, "padding")}
	for i := range trial.groups {
		group := policytest.FirewallGroup(t, model.FirewallGroupID(fmt.Sprint(i)))
		if rapid.IntRange(0, 3).Draw(t, "denies the rest") > 0 {
			rest := []model.FirewallRule{{Action: model.FirewallAllow, Family: model.IPv4}, {Action: model.FirewallAllow, Family: model.IPv6}}
			group.Ingress, group.Egress = append(group.Ingress, rest...), append(group.Egress, rest...)
		}
		trial.groups[i] = group
	}
	return trial
})

// A connection opens exactly if the groups on both sides of the router allow it, as it is after DNAT and before SNAT.
func TestARoutersFiltersAgreeWithTheEvaluator(t *testing.T) {
	r := newCrossingRig(t)
	crossings := r.crossingsOfBothVersions()
	names := slices.Sorted(maps.Keys(crossings))
	var tried, opened int
	for seed := *pairSeed; tried < max(*pairCount/100, 1500); seed++ {
		trial, sides := firewallTrials.Example(seed), crossings[names[seed%len(names)]]
		client, server := sides[0].self.ip, sides[1].self.ip
		like := slices.IndexFunc(trial.packets, func(p policy.Packet) bool { return p.Source.Addr().Is4() == client.Is4() })
		if like < 0 {
			continue
		}
		r.policy.Filters = nil
		for i, group := range trial.groups {
			if deviceFacing(sides[i]) == "qg-public" {
				continue
			}
			for _, direction := range []model.Direction{model.Ingress, model.Egress} {
				rules := slices.Repeat(policy.Rules{{Match: toServers}}, trial.padding)
				for _, rule := range policy.OfFirewall(group, direction) {
					rule.Source.Prefix = moved(rule.Source.Prefix, trial.packets[like].Source.Addr(), client)
					rule.Destination.Prefix = moved(rule.Destination.Prefix, trial.packets[like].Destination.Addr(), server)
					rules = append(rules, rule)
				}
				r.policy.Filters = append(r.policy.Filters, policy.Filter{Device: deviceFacing(sides[i]), Leaving: direction == model.Ingress, Rules: rules})
			}
		}
		r.forgetShares()
		must(t, r.sw.KeepAlive())
		_, err := r.routerRig.routers.Refresh()
		must(t, err)
		r.update()
		r.paveCrossing(sides)

		for _, p := range trial.packets {
			for _, p.Protocol = range []model.Protocol{model.TCP, model.UDP} {
				if p.Source.Port() == 0 {
					continue
				}
				p.Source, p.Destination = netip.AddrPortFrom(client, p.Source.Port()), netip.AddrPortFrom(server, p.Destination.Port())
				want := true
				for i := range sides {
					rules, filtered := r.policy.RulesAt(deviceFacing(sides[i]), i == 1)
					want = want && (!filtered || rules.Evaluate(p, nil).Action == policy.Allow)
				}
				first := packet{from: sides[0].self, to: sides[0].other, fromPort: p.Source.Port(), port: p.Destination.Port()}
				if p.Protocol == model.TCP {
					first = first.withTCP("S", 100, 0)
				}
				r.forgetConnections()
				if got := r.takes(sides[0], first); got != want || !want && len(r.entries()) > 0 {
					t.Fatalf("seed %d: %+v opened: %t, under %+v; the table has %+v", seed, p, got, r.policy, r.entries())
				}
				if tried++; want {
					opened++
				}
			}
		}
		r.forgetConnections()
	}
	if t.Logf("%d of %d opened", opened, tried); opened < tried/10 || opened > tried*9/10 {
		t.Error("the generated packets miss a kind of case")
	}
}

func TestOnlyWhatAFilterAllowsIsBound(t *testing.T) {
	for name, r := range newNATRig(t).ways() {
		r.step(t, name, func() {
			inside := toServers
			inside.Source.Prefix, inside.Destination.Prefix = netip.PrefixFrom(r.sides[0].self.ip, 32), netip.PrefixFrom(r.sides[1].self.ip, 32)
			r.filterInterfaces(policy.Rules{{Match: inside, Action: policy.Allow}})
			r.update()
			r.pave()
			r.wantBound(exchange)

			r.filterInterfaces(policy.Rules{{Match: inside, Action: policy.Allow, Log: true}})
			r.update()
			r.pave()
			r.wantSlow(r.dial(), 0, exchange)
		})
	}
}

// Otherwise the client would only be replying, and a rule that denies it would stop nothing.
func TestTheAnswerToAFlowThatAFirewallHasSeenOpensNothing(t *testing.T) {
	r := newCrossingRig(t)
	r.filterInterfaces(everything)
	// These ports keep no state, so they leave no stamps of their own.
	for r.network = range r.tunnels {
		r.setRules(vm1, policy.Port{Ingress: everything, Egress: everything, Stateless: true}, nil)
		r.setRules(vm2, policy.Port{Ingress: everything, Egress: everything, Stateless: true}, nil)
	}
	for name, sides := range r.crossingsOfBothVersions() {
		r.step(t, name, func() {
			seen, older := r.connect(sides), r.connect(sides)
			r.wantFast(older, ">", false)
			r.forgetConnections()
			r.update()
			r.wantFast(seen, ">", false)
			r.paveCrossing(sides)
			r.wantFast(r.connect(sides), "< >", true)
			r.wantFast(seen, "<", false)
			r.wantFast(older, "<", false)
		})
	}
}

// A router's first group judges the entries that conntrack has by then.
func TestARouterThatMayGetAFirewallKeepsDirectionsUnderAFloodOfAnswers(t *testing.T) {
	r := newCrossingRig(t)
	r.policy.Directed = true
	for name, sides := range r.crossings() {
		r.step(t, name, func() {
			r.paveCrossing(sides)
			tcp, udp := r.connect(sides), r.connect(sides)
			r.wantFast(tcp, exchange, true)
			r.wantFast(udp, ">", true)
			segment, _ := tcp.packets(1, "A", 501, 101)
			datagram, _ := udp.packets(1, "", 0, 0)
			answers := [][]byte{segment.bytes(), datagram.bytes()}
			r.route(answers[0])
			r.route(answers[1])

			var flood sync.WaitGroup
			var stop atomic.Bool
			flood.Go(func() {
				for i := 0; i < 1_000_000 && !stop.Load(); i++ {
					_, _ = unix.Write(r.taps[sides[1].other.mac], answers[i%2])
				}
			})
			err := r.routerRig.routers.Suspend("router")
			stop.Store(true)
			flood.Wait()
			must(r.t, err)
			r.route(answers[0]) // Empties the taps.
			r.wantInRouter(tcp, conntrack.Established)
			r.wantInRouter(udp, 0)
		})
	}
}

func TestAFirewallPassesTheAnswersOverIPv6(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossingsOfBothVersions()["over IPv6"]
	r.addFirewall()
	r.update()
	r.paveCrossing(sides)
	for story, state := range map[string]conntrack.TCPState{exchange: conntrack.Established, "> <": 0} {
		c := r.connect(sides)
		if fast := r.play(c, story, func(i int) { r.moveSwitch(map[bool]Mode{true: On, false: Off}[i == 0]) }); !fast[0] || fast[1] {
			t.Fatalf("of %q, these were forwarded: %v", story, fast)
		}
		r.round()
		r.wantInRouter(c, state)
	}
}

// The firewall drops whatever conntrack finds invalid, as it does an error about a connection that it lacks.
func TestAFirewallPassesOnlyErrorsAboutOpenedConnections(t *testing.T) {
	r := newCrossingRig(t)
	r.addFirewall()
	for name, sides := range r.crossingsOfBothVersions() {
		r.step(t, name, func() {
			unreachable := map[bool]uint8{true: 3, false: 1}[sides[0].self.ip.Is4()]
			r.paveCrossing(sides)
			opened := r.connect(sides)
			r.wantFast(opened, ">", true)
			for _, c := range []crossing{opened, r.connect(sides)} {
				_, received := c.packets(0, "", 0, 0)
				if passed := r.route(errorAbout(received, sides[1].self, sides[1].other, unreachable)) != nil; passed != (c == opened) {
					r.t.Errorf("the error about %v has passed: %t", received.tuple(), passed)
				}
			}
		})
	}
}

func TestTheMarkOfAnOpenedConnectionHoldsOnlyWithinItsRouter(t *testing.T) {
	if model.OpenedMark != bpf.ShuntRouterMarkMARK_OPENED {
		t.Fatal("the rules and the programs use different marks")
	}
	r := newCrossingRig(t)
	in, _ := r.connect(r.crossings()["between subnets"]).packets(0, "", 0, 0)
	for s, program := range r.routerRig.routers.open.routers["router"].hooks.stubs {
		if mark := (door{program, r.nic}).markAfter(t, in.bytes(), 7<<16|model.OpenedMark); mark != 7<<16 {
			t.Errorf("%+v has left the mark %#x", s, mark)
		}
	}
}

func TestExcludedConnectionsStayInTheRouter(t *testing.T) {
	r := newCrossingRig(t)
	for name, sides := range r.crossingsOfBothVersions() {
		only := func(address netip.Addr) policy.Selector {
			return policy.Selector{Prefix: netip.PrefixFrom(address, address.BitLen())}
		}
		// leased sends a flow's packets through the router, and says whether one was forwarded after that.
		leased := func(c crossing, flags string) (fast bool) {
			for _, from := range []int{0, 1, 0, 1} {
				in, out := c.packets(from, flags, 1, 1)
				if r.pass(sides[from], in.bytes(), out.bytes()) {
					fast = true
				} else if to := sides[from^1].device; to != 0 {
					r.sent(to, out)
				} else {
					r.sent(r.uplink, out.through(toPeer))
				}
			}
			return fast
		}
		r.step(t, name, func() {
			for _, excluded := range []policy.Match{
				{Source: only(sides[0].self.ip), Destination: only(sides[1].self.ip)},
				{Source: only(sides[1].self.ip), Destination: only(sides[0].self.ip)},
			} {
				r.policy.Excluded = nil
				r.update()
				if !leased(r.connect(sides), "A") {
					r.t.Fatal("a flow that is not excluded has stayed slow")
				}
				r.policy.Excluded = []policy.Match{excluded}
				r.update()
				before := r.counters().MissReasons["excluded"]
				if leased(r.connect(sides), "A") || r.counters().MissReasons["excluded"] != before+4 {
					r.t.Errorf("in spite of %+v, the counters are %+v", excluded, r.counters())
				}
				r.wantFast(r.connect(sides), exchange, false)
			}

			// The path that TCP earns serves no datagram for the same port.
			helped := toServers
			helped.Protocol = model.UDP
			r.policy.Excluded = []policy.Match{helped}
			r.update()
			r.paveCrossing(sides)
			r.wantFast(r.connect(sides), exchange, true)
			r.wantFast(r.connect(sides), "<", false)
			if leased(r.connect(sides), "") {
				r.t.Error("a flow of an excluded port was forwarded")
			}
		})
	}
}

func TestPoliciesThatAreTooLarge(t *testing.T) {
	const most = int(bpf.ShuntFilterSizeFILTER_PAGE_RULES * bpf.ShuntFilterSizeFILTER_PAGES)
	r := newCrossingRig(t)
	routers, sides := r.routerRig.routers, r.crossings()["to a floating IP"]
	rules := append(slices.Repeat(policy.Rules{{Match: policy.Match{Protocol: model.SCTP}}}, most-1), everything...)
	r.filterInterfaces(rules)
	r.update()
	r.paveCrossing(sides)
	r.wantFast(r.connect(sides), exchange, true)

	for reason, grow := range map[string]func(){
		"has 1537 rules": func() { r.filterInterfaces(append(rules, everything...)) },
		"more than 15 different": func() {
			r.filterInterfaces(everything)
			for i := range 15 {
				r.policy.Filters = append(r.policy.Filters, policy.Filter{Device: fmt.Sprint("qr-", i), Rules: rules[:i]})
			}
		},
	} {
		grow()
		r.update()
		paved := r.connect(sides)
		r.paveBy(paved)
		r.wantFast(r.connect(sides), exchange, false)
		if in, out := paved.packets(0, "A", 1, 1); !bytes.Equal(r.receive(r.nic, in.bytes()), out.bytes()) {
			t.Error("the flow that was seen to pass has no lease")
		}
		if err := routers.NotOpening("router"); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("the reason is %v, want %q", err, reason)
		}
	}

	err := routers.Add(Router{Router: r.routerRig.router, Policy: policy.Router{Excluded: slices.Repeat([]policy.Match{toServers}, most/2)}})
	if _, known := routers.slot("router"); known || err == nil {
		t.Errorf("a router whose exclusions do not fit was added, with %v", err)
	}
}

// markAfter returns the mark with which a frame leaves the program.
func (d door) markAfter(t *testing.T, frame []byte, mark uint32) uint32 {
	var after skbContext
	_, err := d.program.Run(&ebpf.RunOptions{Data: frame, Context: skbContext{Ifindex: uint32(d.device), Mark: mark}, ContextOut: &after})
	must(t, err)
	return after.Mark
}
