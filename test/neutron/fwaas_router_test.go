//go:build e2e && stock && fwaas

package neutron

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/lab"
	"shunt/lab/labtest"
)

var routerFirewallSeed = flag.Uint64("routerfirewall.seed", 1, "chooses the policies of TestRouterFirewalls")

var (
	stockFirewallL3 = stockL3.with(withRouterFirewalls)
	shuntFirewallL3 = shuntL3.with(withRouterFirewalls)
)

// guardedRouter is a legacy router with both of its networks in one firewall group.
type guardedRouter struct {
	site
	*project
	node *node
	// exposed has a floating IP.
	exposed, hidden *vm
	floating        floatingIP
	group           string
	interfaces      []string
	// lastPort keeps each probe from the conntrack entries of the others.
	lastPort *atomic.Uint32
}

// Generated rules tell these ports apart. No probe of theirs goes to probePort.
var (
	guardedServices    = []uint16{7001, 7002, 7003}
	guardedRanges      = []model.PortRange{{Min: 7001, Max: 7002}, {Min: 7003, Max: 7003}}
	guardedSourcePorts = []model.PortRange{{Min: 10000, Max: 19999}, {Min: 20000, Max: 29999}}
)

func newGuardedRouter(t *testing.T) guardedRouter {
	g := guardedRouter{site: newSite(t), project: new(project), lastPort: new(atomic.Uint32)}
	g.node = g.addNodeWith("", shuntL2)
	g.first, g.second = g.addNetwork(false, "10.1.0.0/24", "fd00:1::/64"), g.addNetwork(false, "10.2.0.0/24", "fd00:2::/64")
	router := g.addRouter(g.first, g.second)
	g.id, g.snat = model.RouterID(router.ID), netip.MustParseAddr(router.GatewayInfo.ExternalFixedIPs[0].IPAddress)
	open := g.addOpenGroup()
	boot := func(n *network) *vm {
		port := g.createPort(g.node, n, ports.CreateOpts{SecurityGroups: &[]string{open}})
		return g.plug(g.node, n, port, func(spec *lab.VMSpec) {
			for _, fixed := range port.FixedIPs {
				if address := netip.PrefixFrom(netip.MustParseAddr(fixed.IPAddress), 64); address.Addr().Is6() {
					spec.Addresses, spec.Gateways = append(spec.Addresses, address), append(spec.Gateways, address.Masked().Addr().Next())
				}
			}
		})
	}
	g.exposed, g.hidden = boot(g.first), boot(g.second)
	g.floating = g.addFloatingIP(g.exposed.id)
	g.interfaces = slices.Concat(g.interfacesOf(router.ID, g.first), g.interfacesOf(router.ID, g.second))
	g.serve(g.Outside, outsideName)
	for _, at := range []*lab.Namespace{g.exposed.Namespace, g.hidden.Namespace, g.Outside} {
		for _, port := range guardedServices {
			g.Serve(at, at.Name, int(port), "tcp", "udp")
		}
	}
	g.start(g.node, stockFirewallL3)
	g.awaitAlive(g.node, stockFirewallL3)
	g.schedule(g.project, g.node)
	g.follow(g.inbound(g.floating, g.exposed))
	g.follow(outbound(g.hidden, g.snat))
	g.reach(g.exposed.Namespace, probeAddress(g.hidden.ipv6), g.hidden.id, g.exposed.ipv6)
	g.inRouter("sysctl", "-qw", "net.ipv4.icmp_ratemask=0", "net.ipv6.icmp.ratelimit=0")
	return g
}

func (g guardedRouter) inRouter(argv ...string) string {
	g.Helper()
	return g.Command(g.node.Namespace, slices.Concat([]string{"ip", "netns", "exec", g.id.Namespace()}, argv)...)
}

// generatedGroup is a pair of policies, as the evaluator and the server have it.
type generatedGroup struct {
	*model.FirewallGroup
	policies fields
}

func (g guardedRouter) upload(ingress, egress []model.FirewallRule) generatedGroup {
	return generatedGroup{
		&model.FirewallGroup{AdminUp: true, Ingress: ingress, Egress: egress},
		fields{"ingress_firewall_policy_id": g.addFirewallPolicy(ingress...), "egress_firewall_policy_id": g.addFirewallPolicy(egress...)},
	}
}

func (g guardedRouter) generateRules(random dice) (rules []model.FirewallRule) {
	host := func(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
	prefixes := map[model.Family][]netip.Prefix{
		model.IPv4: {{}, {}, {}, {}, {}, g.first.prefix, g.second.prefix, host(g.exposed.ip), host(g.floating.ip), lab.OutsideAddress.Masked()},
		model.IPv6: {{}, {}, {}, netip.PrefixFrom(g.exposed.ipv6, 64).Masked(), host(g.hidden.ipv6)},
	}
	for range 10 {
		r := model.FirewallRule{
			Action: pick(random, model.FirewallAllow, model.FirewallAllow, model.FirewallDeny, model.FirewallReject),
			Family: pick(random, model.IPv4, model.IPv4, model.IPv6), Disabled: random.IntN(8) == 0,
		}
		icmp := map[model.Family]model.Protocol{model.IPv4: model.ICMP, model.IPv6: model.ICMPv6}[r.Family]
		r.Protocol = pick(random, model.AnyProtocol, icmp, model.TCP, model.TCP, model.UDP, model.UDP)
		r.Source, r.Destination = pick(random, prefixes[r.Family]...), pick(random, prefixes[r.Family]...)
		if r.Protocol.HasPorts() {
			r.SourcePorts = pick(random, nil, nil, &guardedSourcePorts[0], &guardedSourcePorts[1])
			r.DestinationPorts = pick(random, nil, &guardedRanges[0], &guardedRanges[1])
		}
		// Of two equal rules the stock agent drops the first.
		if !slices.Contains(rules, r) {
			rules = append(rules, r)
		}
	}
	return rules
}

// enforce returns once the agent has reported the group.
func (g guardedRouter) enforce(generated generatedGroup) {
	g.Helper()
	g.updateFirewallGroup(g.group, generated.policies)
	g.awaitFirewallStatus(g.group, model.FirewallActive)
}

// guardedPath is a way through the router. real is the destination after NAT.
type guardedPath struct {
	from             *lab.Namespace
	source, to, real netip.Addr
}

func (g guardedRouter) paths() []guardedPath {
	a, b, outside := g.exposed, g.hidden, lab.OutsideAddress.Addr()
	return []guardedPath{
		{a.Namespace, a.ip, b.ip, b.ip}, {b.Namespace, b.ip, a.ip, a.ip},
		{a.Namespace, a.ipv6, b.ipv6, b.ipv6}, {b.Namespace, b.ipv6, a.ipv6, a.ipv6},
		{a.Namespace, a.ip, outside, outside}, {b.Namespace, b.ip, outside, outside},
		{g.Outside, outside, g.floating.ip, a.ip}, {b.Namespace, b.ip, g.floating.ip, a.ip},
	}
}

// attempt opens a connection from a port of the range that p's source begins, and says what became of it within limit.
func (g guardedRouter) attempt(path guardedPath, p policy.Packet, limit time.Duration) policy.Action {
	ctx, cancel := context.WithTimeout(g.Context(), limit)
	defer cancel()
	if !p.Protocol.HasPorts() {
		output, err := path.from.Run(g.Context(), "ping", "-n", "-c1", "-W", fmt.Sprint(limit.Seconds()), "-I", path.source.String(), path.to.String())
		switch {
		case err == nil:
			return policy.Allow
		case strings.Contains(strings.ToLower(output+err.Error()), "port unreachable"):
			return policy.Reject
		}
		return policy.Deny
	}
	source := netip.AddrPortFrom(path.source, p.Source.Port()+uint16(g.lastPort.Add(1)%10000))
	dialer := &net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(source)}
	if p.Protocol == model.UDP {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(source)
	}
	conn, err := path.from.DialWith(ctx, dialer, p.Protocol.Name(), netip.AddrPortFrom(path.to, p.Destination.Port()).String())
	if err == nil {
		defer conn.Close()
		_, err = conn.Write([]byte("?\n"))
		if err = errors.Join(err, conn.SetReadDeadline(time.Now().Add(limit))); err == nil {
			_, err = conn.Read(make([]byte, 128))
		}
	}
	switch {
	case err == nil:
		return policy.Allow
	case errors.Is(err, syscall.ECONNREFUSED):
		return policy.Reject
	}
	return policy.Deny
}

// expectVerdicts holds every kind of first packet on every path against the evaluator, and counts the verdicts.
func (g guardedRouter) expectVerdicts(generated generatedGroup) (counts map[policy.Action]int) {
	groupAt := func(addr netip.Addr) *model.FirewallGroup {
		if addr == lab.OutsideAddress.Addr() {
			return nil
		}
		return generated.FirewallGroup
	}
	counts = map[policy.Action]int{}
	var probes sync.WaitGroup
	for _, path := range g.paths() {
		packet := func(protocol model.Protocol, from, to uint16) policy.Packet {
			return policy.Packet{Protocol: protocol, Source: netip.AddrPortFrom(path.source, from), Destination: netip.AddrPortFrom(path.real, to)}
		}
		packets := []policy.Packet{packet(map[bool]model.Protocol{true: model.ICMP, false: model.ICMPv6}[path.source.Is4()], 0, 0)}
		for _, from := range guardedSourcePorts {
			for _, to := range guardedServices {
				packets = append(packets, packet(model.TCP, from.Min, to), packet(model.UDP, from.Min, to))
			}
		}
		for _, p := range packets {
			want := policy.OfCrossing(groupAt(path.source), groupAt(path.real)).Evaluate(p, nil).Action
			counts[want]++
			probes.Go(func() {
				got := g.attempt(path, p, silence)
				// A busy machine may lose or delay a probe, but it makes up no answer.
				for retries := 5; got == policy.Deny && want != policy.Deny && retries > 0; retries-- {
					got = g.attempt(path, p, silence)
				}
				if names := [...]string{policy.Deny: "denied", policy.Allow: "allowed", policy.Reject: "rejected"}; got != want {
					g.Errorf("%s from %s to %s, called as %s, is %s, but should be %s", p.Protocol.Name(), p.Source, p.Destination, path.to, names[got], names[want])
				}
			})
		}
	}
	probes.Wait()
	if g.Failed() {
		g.Log(g.filterRules())
	}
	return counts
}

// filterRules leaves out those that ask for a mark, of which Shunt has more.
func (g guardedRouter) filterRules() (rules []string) {
	for _, program := range []string{"iptables", "ip6tables"} {
		for line := range strings.Lines(g.inRouter(program, "-S")) {
			if strings.Contains(line, plan.Owner.Prefix) && !strings.Contains(line, "mark ") {
				rules = append(rules, program+" "+line)
			}
		}
	}
	// The stock agent hooks the ports in the order of a set.
	place := func(rule string) string {
		if chain := strings.Join(strings.Fields(rule)[:3], " "); !strings.HasSuffix(chain, "FORWARD") {
			return chain
		}
		return rule
	}
	slices.SortStableFunc(rules, func(a, b string) int { return strings.Compare(place(a), place(b)) })
	return rules
}

func (g guardedRouter) stage(name string, run func(guardedRouter)) {
	if g.run(name, func(s site) { sub := g; sub.site = s; run(sub) }); g.Failed() {
		g.FailNow()
	}
}

func TestRouterFirewalls(t *testing.T) {
	g := newGuardedRouter(t)
	random := dice{rand.New(rand.NewPCG(*routerFirewallSeed, 0))}
	var generated []generatedGroup
	for range 3 {
		generated = append(generated, g.upload(g.generateRules(random), g.generateRules(random)))
	}
	// Everything may leave, and only TCP may enter.
	plain := g.upload([]model.FirewallRule{{Action: model.FirewallAllow, Family: model.IPv4, Protocol: model.TCP}},
		[]model.FirewallRule{{Action: model.FirewallAllow, Family: model.IPv4}})
	g.group = g.addFirewallGroup(nil, nil, g.interfaces...).id
	g.awaitFirewallStatus(g.group, model.FirewallActive)

	var stockRules [][]string
	sameVerdicts := func(g guardedRouter) {
		total := map[policy.Action]int{}
		for i, group := range generated {
			g.enforce(group)
			for action, count := range g.expectVerdicts(group) {
				total[action] += count
			}
			if rules := g.filterRules(); i == len(stockRules) {
				stockRules = append(stockRules, rules)
			} else if diff := cmp.Diff(stockRules[i], rules); diff != "" {
				g.Errorf("-stock +Shunt:\n%s", diff)
			}
		}
		if g.Logf("allowed %d, denied %d, rejected %d", total[policy.Allow], total[policy.Deny], total[policy.Reject]); len(total) < 3 {
			g.Error("the policies lack a verdict; choose another seed")
		}
	}
	g.stage("stock", sameVerdicts)
	g.stage("takeover", func(g guardedRouter) { g.takeover(plain) })
	g.stage("Shunt accelerated", sameVerdicts)
	g.stage("a new rule stops accelerated connections", func(g guardedRouter) { g.revocation(plain) })
	g.switchFastPath("off", g.node)
	g.stage("Shunt", sameVerdicts)
	g.switchFastPath("on", g.node)
	g.stage("statuses", func(g guardedRouter) { g.statuses(plain) })
	g.stage("rollback", func(g guardedRouter) {
		g.enforce(generated[0])
		g.swap(g.node, shuntFirewallL3, stockFirewallL3)
		g.AwaitThat("the stock agent has its own rules again", func() error {
			return labtest.Equal(strings.Contains(g.inRouter("iptables", "-S"), "connmark") || !slices.Equal(g.filterRules(), stockRules[0]), false)
		})
		g.expectVerdicts(generated[0])
		g.enforce(generated[1])
		g.expectVerdicts(generated[1])
	})
}

func (g guardedRouter) takeover(plain generatedGroup) {
	atExposed, atOutside := g.addSink(g.exposed.Namespace), g.addSink(g.Outside)
	g.enforce(g.upload([]model.FirewallRule{{Action: model.FirewallAllow, Family: model.IPv4}}, nil))
	unwanted := g.openFlow(g.Outside, g.floating.ip)
	g.enforce(plain)
	// The stock agent goes by the last group that it has seen, whichever that was, when it picks entries to delete.
	g.Try(g.node.Namespace, "ip", "netns", "exec", g.id.Namespace(), "conntrack", "-D", "-p", "udp")
	g.Must(labtest.Equal(unwanted.send(silence) == nil, false))
	wanted := []flow{g.openFlow(g.hidden.Namespace, lab.OutsideAddress.Addr()), g.openFlow(g.exposed.Namespace, lab.OutsideAddress.Addr())}
	streams := []*labtest.Probe{g.follow(g.inbound(g.floating, g.exposed)), g.follow(outbound(g.hidden, g.snat))}
	g.Must(labtest.Contains(g.check(g.node, shuntFirewallL3), fmt.Sprint(len(g.interfaces), " router interfaces are in firewall groups")))

	arrived, stop := atExposed.early.Load(), g.keepSending(unwanted)
	g.withoutLoss(func() { g.swap(g.node, stockFirewallL3, shuntFirewallL3) }, wanted...)
	g.withoutLoss(func() { g.crash(g.node, shuntFirewallL3) }, wanted...)
	stop()
	g.Must(labtest.Equal(atExposed.early.Load(), arrived))
	for _, stream := range streams {
		g.Must(stream.Exchange())
	}
	g.Logf("%d datagrams crossed without a loss", atOutside.early.Load())
	g.Must(labtest.Matches(g.Command(g.node.Namespace, labtest.Binary(g), "status"), g.group+` +`+string(g.id)+` +ACTIVE +4 +1 +1`))
}

func (g guardedRouter) revocation(plain generatedGroup) {
	g.enforce(plain)
	denied, bystander := g.follow(g.inbound(g.floating, g.exposed)), g.follow(outbound(g.hidden, g.snat))
	g.awaitRouting(g.node, g.project, true, denied.Exchange)
	ingress := plain.policies["ingress_firewall_policy_id"].(string)
	rule := g.prependFirewallRule(ingress, model.FirewallRule{Action: model.FirewallDeny, Family: model.IPv4, Source: lab.OutsideAddress.Masked()})
	g.AwaitThat("the group is active", func() error {
		status := g.firewallStatus(g.group)
		if denied.ExchangeWithin(silence/4) == nil && status == model.FirewallActive {
			g.Fatal("the group is active, and the connection still carries traffic")
		}
		return labtest.Equal(status, model.FirewallActive)
	})
	g.awaitCut(g.Outside, denied)
	g.Must(bystander.Exchange())
	g.removeFirewallRule(ingress, rule)
	g.awaitFirewallStatus(g.group, model.FirewallActive)
	g.follow(g.inbound(g.floating, g.exposed))
}

func (g guardedRouter) statuses(plain generatedGroup) {
	g.enforce(plain)
	stream := g.follow(outbound(g.hidden, g.snat))
	// The plugin tells no agent of the admin state, until something else changes.
	g.updateFirewallGroup(g.group, fields{"admin_state_up": false, "ingress_firewall_policy_id": nil})
	g.awaitFirewallStatus(g.group, model.FirewallDown)
	g.awaitCut(g.hidden.Namespace, stream)

	g.updateFirewallGroup(g.group, fields{"admin_state_up": true, "ports": []string{}})
	g.awaitFirewallStatus(g.group, model.FirewallInactive)
	g.follow(g.inbound(g.floating, g.exposed))

	g.stop(g.node, shuntFirewallL3)
	g.updateFirewallGroup(g.group, fields{"ports": g.interfaces})
	g.Must(labtest.Equal(g.firewallStatus(g.group), "PENDING_UPDATE"))
	g.start(g.node, shuntFirewallL3)
	g.awaitFirewallStatus(g.group, model.FirewallActive)
	g.expectBlocked(g.Outside, probeAddress(g.floating.ip))
	g.follow(outbound(g.hidden, g.snat))
}
