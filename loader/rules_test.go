package loader

import (
	"flag"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
	"shunt/maps"
)

var (
	pairCount = flag.Int("pairs", 20000, "how many generated pairs of policy and packet go through the programs")
	pairSeed  = flag.Int("pairs.seed", 0, "the seed of the first generated policy")
)

// These are among the MACs that the generated sets name.
var pairedMAC, farMAC = model.MAC{2, 5: 1}, model.MAC{2, 5: 2}

// A trial has rules for vm1 and vm2, and first packets whose MACs are still to be chosen.
type trial struct {
	rules   [2]policy.Port
	sets    policy.Sets
	pairs   []model.AddressPair
	packets []policy.Packet
}

var trials = rapid.Custom(func(t *rapid.T) trial {
	c := trial{sets: policytest.Sets(t)}
	for i := range c.rules {
		// One draw allows too little.
		first := policytest.Groups(t)
		c.rules[i] = policy.OfGroups(slices.Concat(first, policytest.Groups(t), policytest.Groups(t)))
		c.rules[i].Stateless = policy.OfGroups(first).Stateless
	}
	for _, prefix := range []string{"10.0.0.0/30", "10.0.0.4/31", "0.0.0.0/0", "fd00::/126", "fd00::6/128", "::/0"} {
		if mac := rapid.SampledFrom([]model.MAC{vm1.mac, pairedMAC, vm1.mac, {}}).Draw(t, "MAC"); mac != (model.MAC{}) {
			c.pairs = append(c.pairs, model.AddressPair{MAC: mac, Prefix: netip.MustParsePrefix(prefix)})
		}
	}
	c.packets = slices.DeleteFunc(slices.Concat(policytest.Packets(t), policytest.Packets(t)), func(p policy.Packet) bool {
		return p.Protocol != model.TCP && p.Protocol != model.UDP || p.Source.Addr() == p.Destination.Addr()
	})
	return c
})

func packetOf(p policy.Packet, flags string, seq, ack uint32) packet {
	built := packet{
		from: endpoint{p.SourceMAC, p.Source.Addr()}, to: endpoint{p.DestinationMAC, p.Destination.Addr()},
		fromPort: p.Source.Port(), port: p.Destination.Port(),
	}
	if p.Protocol == model.TCP {
		return built.withTCP(flags, seq, ack)
	}
	return built
}

// allows asks the evaluator about each local end of a packet. For an answer, stateful ports are not asked again.
func (c trial) allows(r *openingRig, p policy.Packet, sets policy.Sets, isAnswer bool) bool {
	for i, rules := range c.rules {
		port := &r.red.Ports[i]
		if isAnswer && !rules.Stateless {
			continue
		}
		if r.portOf(p.SourceMAC) == port && rules.Egress.Evaluate(p, sets).Action != policy.Allow ||
			r.portOf(p.DestinationMAC) == port && rules.Ingress.Evaluate(p, sets).Action != policy.Allow {
			return false
		}
	}
	return true
}

// owns says whether an end is remote, or has an address of its port.
func (r *openingRig) owns(mac model.MAC, end netip.AddrPort) bool {
	port := r.portOf(mac)
	return port == nil || slices.ContainsFunc(port.Sources(), func(source model.AddressPair) bool {
		return source.MAC == mac && source.Prefix.Contains(end.Addr())
	})
}

// The programs forward exactly what the evaluator allows, but for two things that they leave to OVS: an address that
// its port does not own, and a member of a set that is known by its MAC.
func TestTheProgramsAgreeWithTheEvaluator(t *testing.T) {
	r := newOpeningRig(t)
	r.red.Ports, r.red.Remotes = r.red.Ports[:2], []model.RemotePort{{MAC: farMAC, Peer: peer.ip}}
	r.red.Ports[1].AddressPairs = []model.AddressPair{
		{MAC: vm2.mac, Prefix: netip.MustParsePrefix("10.0.0.0/29")}, {MAC: vm2.mac, Prefix: netip.MustParsePrefix("fd00::/125")},
	}
	var pairs, opened, answered, byMAC, foreign int
	for seed := *pairSeed; pairs < *pairCount; seed++ {
		c, byAddress := trials.Example(seed), policy.Sets{}
		for id, members := range c.sets {
			byAddress[id] = slices.DeleteFunc(slices.Clone(members), model.Member.ByMAC)
			must(t, r.sw.SetMembers(id, members))
		}
		if seed%32 == 0 {
			r.forgetShares()
			must(t, r.sw.KeepAlive())
		}
		r.red.Ports[0].AddressPairs = c.pairs
		r.setRules(vm1, c.rules[0], c.sets)
		r.setRules(vm2, c.rules[1], c.sets)
		r.pave()

		for i, p := range c.packets {
			// Most packets have the MAC that goes with vm1's address.
			macFor := func(end netip.AddrPort) model.MAC {
				if r.portOf(pairedMAC) != nil && r.owns(pairedMAC, end) == (i%8 != 0) {
					return pairedMAC
				}
				return vm1.mac
			}
			from, to := macFor(p.Source), macFor(p.Destination)
			for _, macs := range [][2]model.MAC{{from, farMAC}, {farMAC, to}, {from, vm2.mac}, {vm2.mac, to}} {
				p.SourceMAC, p.DestinationMAC = macs[0], macs[1]
				pairs++
				r.forgetConnections()
				owned := r.owns(p.SourceMAC, p.Source) && r.owns(p.DestinationMAC, p.Destination)
				want := owned && c.allows(r, p, byAddress, false)
				if got := r.send(packetOf(p, "S", 100, 0)); (got == forwarded) != want || !want && got != unhinted {
					t.Fatalf("seed %d: %+v was %s, under %+v", seed, p, got, c)
				}
				switch {
				case want:
					opened++
					answer := policytest.Reply(p)
					got := r.send(packetOf(answer, "SA", 500, 101))
					if (got == forwarded) != c.allows(r, answer, byAddress, true) {
						t.Fatalf("seed %d: the answer to %+v was %s, under %+v", seed, p, got, c)
					}
					if got == forwarded {
						answered++
					}
				case !owned:
					foreign++
				case c.allows(r, p, c.sets, false):
					byMAC++
				}
			}
		}
	}
	t.Logf("%d pairs: %d opened, of which %d were answered; %d were allowed only by a MAC; %d had a foreign address", pairs, opened, answered, byMAC, foreign)
	if opened < pairs/10 || answered == opened {
		t.Error("the generated packets miss a kind of case")
	}
}

func TestAPortWithAThousandRulesAndAGroupOfTenThousand(t *testing.T) {
	const ruleCount, memberCount = 1000, 10000
	member := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(n >> 7), byte(n << 1)}) }
	sets := policy.Sets{}
	for n := range memberCount {
		sets["big"] = append(sets["big"], model.Member{Prefix: netip.PrefixFrom(member(n), 32)})
	}
	// The ranges overlap their neighbours, and each is for the group or for a prefix of its own.
	var rules policy.Port
	for n := range ruleCount {
		rule := policy.Rule{Action: policy.Allow, Match: policy.Match{Family: model.IPv4, Protocol: []model.Protocol{model.TCP, model.UDP}[n/4%2]}}
		rule.Destination.Ports = &model.PortRange{Min: uint16(2000 + 50*n), Max: uint16(2000 + 50*n + 70)}
		if rule.Source.Set = "big"; n%2 == 0 {
			rule.Source = policy.Selector{Prefix: netip.PrefixFrom(member(10*n), 30).Masked()}
		}
		rules.Ingress = append(rules.Ingress, rule)
	}
	if maps.CompilePolicy(rules).Truncated {
		t.Fatal("the rules do not fit")
	}
	r := newOpeningRig(t)
	r.setRules(vm1, rules, sets)
	r.pave()

	outcomes := map[bool]int{}
	check := func(n int, source netip.Addr) {
		p := policy.Packet{
			Protocol: rules.Ingress[n].Protocol, SourceMAC: remote.mac, DestinationMAC: vm1.mac,
			Source: netip.AddrPortFrom(source, 40000), Destination: netip.AddrPortFrom(vm1.ip, uint16(2000+50*n+n%73-1)),
		}
		r.forgetConnections()
		// A rule matches only near its own ports.
		want := rules.Ingress[max(0, n-2):min(n+3, ruleCount)].Evaluate(p, sets).Action == policy.Allow
		if got := r.send(packetOf(p, "S", 100, 0)); (got == forwarded) != want {
			t.Fatalf("%+v was %s", p, got)
		}
		outcomes[want]++
	}
	for n := 0; n < ruleCount; n += 3 {
		check(n, member(10*n))
		check(n, member(10*n+5).Next())
	}
	if min(outcomes[true], outcomes[false]) < ruleCount/4 {
		t.Fatalf("allowed and denied: %v", outcomes)
	}

	last := datagram(endpoint{remote.mac, member(memberCount - 1)}, vm1).with(func(p *packet) { p.port = 2000 + 50*(ruleCount-1) + 60 })
	r.want(last, forwarded)
	must(t, r.sw.SetMembers("big", sets["big"][:memberCount-1]))
	r.setRules(vm1, rules, sets)
	r.pave()
	r.want(last, asOriginal)
}

func TestOnlyAPortsOwnAddressesUseAConnection(t *testing.T) {
	r, out := newOpeningRig(t), datagram(vm1, remote)
	r.shakeHands(out)
	data := out.withTCP("A", 101, 501)

	// OVS drops these for their source, so they must not end the connection.
	r.want(data.with(func(p *packet) { p.from.mac = vm2.mac }), asOriginal)
	r.want(out.withTCP("R", 101, 0).with(func(p *packet) { p.from.mac = vm2.mac }), asOriginal)
	r.want(out.answer().withTCP("A", 501, 101).with(func(p *packet) { p.to.mac = vm2.mac }), asReply)
	r.wantState(maps.Established)

	// The port has a path from each of its MACs, but each MAC has its own addresses.
	r.red.Ports[0].AddressPairs = []model.AddressPair{{MAC: pairedMAC, Prefix: netip.MustParsePrefix("10.0.0.77/32")}}
	r.change(vm1, allowAll)
	r.want(data, forwarded)
	r.want(data.with(func(p *packet) { p.from.mac = pairedMAC }), asOriginal)
}

func TestRulesThatChangeInMidConnection(t *testing.T) {
	for name, in := range map[string]packet{"remote": datagram(remote, vm1), "local": datagram(vm2, vm1), "IPv6": datagram(open, vm1).v6()} {
		t.Run(name, func(t *testing.T) {
			r := newOpeningRig(t)
			r.shakeHands(in)
			r.want(in, forwarded)
			wantAll := func(original, reply fate) {
				t.Helper()
				r.want(in.withTCP("A", 101, 501), original)
				r.want(in.answer().withTCP("A", 501, 101), reply)
				r.want(in, original)
				r.want(in.answer(), reply)
			}
			wantAll(forwarded, forwarded)
			must(t, r.sw.Suspend(r.slots[r.red1]))
			wantAll(asOriginal, asReply)
			// The egress rule must not let the answers out.
			r.change(vm1, onlyOut)
			wantAll(asOriginal, asReply)
			r.change(vm1, onlyIn)
			wantAll(forwarded, forwarded)
			if name == "local" {
				r.change(vm2, onlyIn)
				wantAll(asOriginal, asReply)
				r.change(vm1, allowAll)
				r.change(vm2, policy.Port{Egress: everything, Stateless: true})
				wantAll(forwarded, asReply)
			}
		})
	}
}

func TestPathsWithoutStateNeedNoEntry(t *testing.T) {
	r := newOpeningRig(t)
	r.change(vm1, policy.Port{Egress: everything, Stateless: true})
	for _, from := range []endpoint{open, vm1} {
		out := datagram(from, remote)
		r.want(out, forwarded)
		r.want(out.withTCP("FA", 1, 1), forwarded)
		r.want(out.with(func(p *packet) { p.port = 67 }), unhinted)
	}
	r.want(datagram(remote, open), forwarded)
	r.want(datagram(remote, vm1), unhinted)
	r.wantState(0)
}

func TestWhatNeverOpens(t *testing.T) {
	r, out := newOpeningRig(t), datagram(vm1, remote)
	for _, p := range []packet{
		out.with(func(p *packet) { p.port = 69 }), out.with(func(p *packet) { p.fromPort = 67 }),
		out.withTCP("S", 1, 0).with(func(p *packet) { p.port = 21 }), out.with(func(p *packet) { p.to.ip = vm1.ip }),
		out.withTCP("SA", 1, 1), out.withTCP("A", 1, 1), out.withTCP("FA", 1, 1), out.withTCP("R", 1, 0),
		out.withTCP("SF", 1, 0), out.withTCP("SR", 1, 0), out.withTCP("P", 1, 0),
		out.with(func(p *packet) { p.size = tenantMTU }),
	} {
		r.want(p, unhinted)
	}
	r.wantState(0)

	// A port whose rules are not all that decides has no paths, in either direction.
	r.setRules(vm1, allowAll, nil)
	r.red.Ports[0].HasPaths = false
	r.write(r.red)
	r.pave()
	r.want(out.withTCP("S", 1, 0), unhinted)
	r.want(out.answer().withTCP("S", 1, 0), unhinted)
}

func TestEqualAddressesOnTwoNetworksAreTwoConnections(t *testing.T) {
	r, out := newOpeningRig(t), datagram(vm1, remote)
	r.shakeHands(out)
	r.want(out, forwarded)

	r.network = &r.blue
	r.change(vm1, onlyOut)
	for _, p := range []packet{out.answer(), out.answer().withTCP("A", 501, 101), out.answer().withTCP("R", 501, 0), out.withTCP("A", 101, 501)} {
		r.want(p, unhinted)
	}
	if got := r.sendBy(r.doorOf(remote.mac), errorAbout(out, remote, vm1, 3)); got != unhinted {
		t.Fatalf("an error about the other network's flow was %s", got)
	}
	// Here the other end opens.
	r.change(vm1, onlyIn)
	r.shakeHands(out.answer())

	r.network = &r.red
	r.moveSwitch(Off)
	r.want(out.withTCP("A", 101, 501), asOriginal)
	r.network = &r.blue
	r.want(out.withTCP("A", 501, 101), asReply)
	r.wantCounted()
}
