//go:build e2e && stock && fwaas

package neutron

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	withPortFirewalls = "[agent]\nextensions = fwaas_v2\n[fwaas]\nfirewall_l2_driver = ovs\n[ovs]\novsdb_timeout = 60\n"
	// The generated rules are about the ports between these. The security group allows all but the last.
	firstGuardedPort, lastGuardedPort = probePort + 1, probePort + 5
)

// guardedSources are the ranges from which probes take their source ports.
var guardedSources = [2]model.PortRange{{Min: 20480, Max: 24575}, {Min: 24576, Max: 28671}}

// A guardedVM has a firewall group of its own.
type guardedVM struct {
	*vm
	firewallGroup
	rules model.FirewallGroup
}

// guardedPorts is a client, a server on its node, and one on another.
type guardedPorts struct {
	site
	members           []*node
	client, near, far *guardedVM
	// standalone says that the nodes have no security groups.
	standalone bool
	random     *rand.Rand
	// probes counts them, so that each has a new source port.
	probes *uint16
}

func newGuardedPorts(t *testing.T, standalone bool) guardedPorts {
	g := guardedPorts{site: newSite(t), standalone: standalone, random: rand.New(rand.NewPCG(*paritySeed, 0)), probes: new(uint16)}
	options := withPortFirewalls
	if standalone {
		options += "[securitygroup]\nfirewall_driver = noop\n"
	}
	g.members = []*node{g.addNodeWith(options), g.addNodeWith(options)}
	for _, n := range g.members {
		g.start(n, shuntL2)
	}
	network, group := g.addNetwork(false, "10.1.0.0/24", "2001:db8:1::/64"), g.addGroup()
	for _, ether := range []rules.RuleEtherType{rules.EtherType4, rules.EtherType6} {
		g.allow(group, rules.CreateOpts{EtherType: ether, Protocol: rules.ProtocolICMP})
		for _, protocol := range []rules.RuleProtocol{rules.ProtocolTCP, rules.ProtocolUDP} {
			g.allow(group, rules.CreateOpts{EtherType: ether, Protocol: protocol, PortRangeMin: probePort, PortRangeMax: lastGuardedPort - 1})
		}
	}
	g.client, g.near, g.far = g.bootGuarded(g.members[0], network, group), g.bootGuarded(g.members[0], network, group), g.bootGuarded(g.members[1], network, group)
	return g
}

func (g guardedPorts) bootGuarded(n *node, network *network, group string) *guardedVM {
	g.Helper()
	g.awaitAlive(n, shuntL2)
	port := g.createPort(n, network, ports.CreateOpts{SecurityGroups: &[]string{group}})
	v := &guardedVM{vm: g.plug(n, network, port, func(spec *lab.VMSpec) {
		for _, fixed := range port.FixedIPs {
			if ip := netip.MustParseAddr(fixed.IPAddress); ip.Is6() {
				spec.Addresses = append(spec.Addresses, netip.PrefixFrom(ip, 64))
			}
		}
	})}
	g.awaitPortStatus(v.vm, "ACTIVE")
	for port := firstGuardedPort; port <= lastGuardedPort; port++ {
		g.Serve(v.Namespace, "guarded", port, "tcp", "udp")
	}
	g.leaveDefaultGroup(port.ID)
	v.firewallGroup = g.addFirewallGroup(nil, nil, port.ID)
	g.awaitFirewallStatus(v.firewallGroup.id, model.FirewallActive)
	return v
}

// leaveDefaultGroup undoes what the plugin does when a port is bound.
func (s site) leaveDefaultGroup(port string) {
	s.Helper()
	var reply struct {
		Groups []struct {
			ID    string
			Ports []string
		} `json:"firewall_groups"`
	}
	s.request(http.MethodGet, "fwaas/firewall_groups", nil, &reply)
	for _, group := range reply.Groups {
		if i := slices.Index(group.Ports, port); i >= 0 {
			s.awaitFirewallStatus(group.ID, model.FirewallActive)
			s.updateFirewallGroup(group.ID, fields{"ports": slices.Delete(group.Ports, i, i+1)})
			s.awaitFirewallReport(group.ID)
		}
	}
}

// awaitFirewallReport waits until an agent has reported any status.
func (s site) awaitFirewallReport(id string) {
	s.Helper()
	s.AwaitThat("firewall group "+id+" is not pending", func() error {
		return labtest.Equal(strings.HasPrefix(string(s.firewallStatus(id)), "PENDING"), false)
	})
}

// drawRules allows IPv4 UDP to probePort, except at the client. Unless full is set, it leaves out
// what the stock agent ignores: addresses, whether a rule is enabled, and rules for ICMP over IPv6.
func (g guardedPorts) drawRules(v *guardedVM, direction model.Direction, full bool) []model.FirewallRule {
	all := []model.FirewallRule{{Action: model.FirewallDeny, Family: model.IPv4, Protocol: model.UDP, DestinationPorts: &model.PortRange{Min: probePort, Max: probePort}}}
	if v != g.client || direction == model.Egress {
		all[0].Action = model.FirewallAllow
	}
	oneIn := func(n int) bool { return g.random.IntN(n) == 0 }
	for range 4 {
		r := model.FirewallRule{
			Action:   []model.FirewallAction{model.FirewallAllow, model.FirewallAllow, model.FirewallDeny, model.FirewallReject}[g.random.IntN(4)],
			Family:   []model.Family{model.IPv4, model.IPv6}[g.random.IntN(2)],
			Protocol: []model.Protocol{model.TCP, model.TCP, model.UDP, model.UDP, model.ICMP}[g.random.IntN(5)],
			Disabled: full && oneIn(5),
		}
		switch {
		case r.Protocol != model.ICMP:
			low := firstGuardedPort + g.random.IntN(lastGuardedPort-firstGuardedPort)
			r.DestinationPorts = &model.PortRange{Min: uint16(low), Max: uint16(low + g.random.IntN(3))}
			if oneIn(3) {
				r.SourcePorts = &guardedSources[g.random.IntN(2)]
			}
		case r.Family == model.IPv6 && full:
			r.Protocol = model.ICMPv6
		default:
			r.Family = model.IPv4
		}
		for _, end := range []*netip.Prefix{&r.Source, &r.Destination} {
			if address := []*guardedVM{g.client, g.near, g.far}[g.random.IntN(3)].address(r.Family); full && oneIn(2) {
				*end = netip.PrefixFrom(address, address.BitLen())
			}
		}
		all = append(all, r)
	}
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		if !oneIn(5) {
			all = append(all, model.FirewallRule{Action: model.FirewallAllow, Family: family})
		}
	}
	return all
}

func (v *guardedVM) address(family model.Family) netip.Addr {
	if family == model.IPv6 {
		return v.ipv6
	}
	return v.ip
}

// generate gives every group new rules, and waits until it is active.
func (g guardedPorts) generate(full bool) {
	g.Helper()
	for _, v := range []*guardedVM{g.client, g.near, g.far} {
		v.rules = model.FirewallGroup{AdminUp: true, Ingress: g.drawRules(v, model.Ingress, full), Egress: g.drawRules(v, model.Egress, full)}
		for direction, policy := range map[model.Direction]string{model.Ingress: v.ingress, model.Egress: v.egress} {
			var ids []string
			for _, rule := range v.rules.Rules(direction) {
				ids = append(ids, g.addFirewallRule(rule))
			}
			g.request(http.MethodPut, "fwaas/firewall_policies/"+policy, fields{"firewall_policy": fields{"firewall_rules": ids}}, nil)
			g.awaitFirewallStatus(v.firewallGroup.id, model.FirewallActive)
		}
	}
}

// answered reports whether a connection gets an answer.
func (g guardedPorts) answered(from *guardedVM, first policy.Packet) bool {
	ctx, cancel := context.WithTimeout(g.Context(), silence)
	defer cancel()
	var dialer net.Dialer
	switch first.Protocol {
	case model.TCP:
		dialer.LocalAddr = net.TCPAddrFromAddrPort(first.Source)
	case model.UDP:
		dialer.LocalAddr = net.UDPAddrFromAddrPort(first.Source)
	default:
		_, err := from.Run(g.Context(), "ping", "-c", "1", "-W", "2", first.Destination.Addr().String())
		return err == nil
	}
	conn, err := from.DialWith(ctx, &dialer, first.Protocol.Name(), first.Destination.String())
	if err != nil {
		return false
	}
	defer conn.Close()
	_, err = conn.Write([]byte("probe\n"))
	if err = errors.Join(err, conn.SetDeadline(time.Now().Add(silence))); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	return err == nil
}

// firstPackets returns one of each kind that the rules tell apart.
func (g guardedPorts) firstPackets(from, to *guardedVM) (packets []policy.Packet) {
	for family, ping := range map[model.Family]model.Protocol{model.IPv4: model.ICMP, model.IPv6: model.ICMPv6} {
		add := func(protocol model.Protocol, source, destination uint16) {
			packets = append(packets, policy.Packet{
				Protocol: protocol, Source: netip.AddrPortFrom(from.address(family), source), Destination: netip.AddrPortFrom(to.address(family), destination),
			})
		}
		add(ping, 0, 0)
		for port := uint16(firstGuardedPort); port <= lastGuardedPort; port++ {
			for _, sources := range guardedSources {
				*g.probes++
				source := sources.Min + *g.probes%(sources.Max-sources.Min)
				add(model.TCP, source, port)
				add(model.UDP, source, port)
			}
		}
	}
	return packets
}

// verdictsAreThePolicys fails at once if a probe passes that must not, and repeats them until all that may have passed.
func (g guardedPorts) verdictsAreThePolicys() {
	g.Helper()
	allows := func(v *guardedVM, direction model.Direction, first policy.Packet) bool {
		return policy.OfFirewall(&v.rules, direction).Evaluate(first, nil).Action == policy.Allow
	}
	var passed, total int
	g.Await(func() error {
		var (
			probes       sync.WaitGroup
			mu           sync.Mutex
			leaked, lost []string
		)
		passed, total = 0, 0
		for _, pair := range [][2]*guardedVM{{g.client, g.near}, {g.client, g.far}, {g.near, g.client}, {g.far, g.client}} {
			for _, first := range g.firstPackets(pair[0], pair[1]) {
				want := allows(pair[0], model.Egress, first) && allows(pair[1], model.Ingress, first) && (g.standalone || first.Destination.Port() != lastGuardedPort)
				total++
				probes.Go(func() {
					got, name := g.answered(pair[0], first), fmt.Sprint(first.Protocol.Name(), " ", first.Source, " > ", first.Destination)
					mu.Lock()
					defer mu.Unlock()
					switch {
					case got && want:
						passed++
					case got:
						leaked = append(leaked, name)
					case want:
						lost = append(lost, name)
					}
				})
			}
		}
		probes.Wait()
		if leaked != nil {
			g.Fatalf("these are denied, and have passed: %q", leaked)
		}
		return labtest.Equal(strings.Join(lost, "\n"), "")
	})
	if g.Logf("%d of %d probes are allowed", passed, total); passed == 0 || passed == total {
		g.Fatal("the generated rules tell no probes apart")
	}
}

// handOver swaps the agents while an allowed flow must lose nothing, and a denied one must not get through.
func (g guardedPorts) handOver(from, to program, allowed []flow, denied flow, atClient *sink) {
	g.Helper()
	stop := g.keepSending(denied)
	g.withoutLoss(func() {
		for _, n := range g.members {
			g.stop(n, from)
			g.start(n, to)
		}
		for _, n := range g.members {
			g.awaitSync(n, to)
		}
		g.awaitSweep(g.members[0], g.near)
		g.awaitSweep(g.members[1], g.far)
	}, allowed...)
	stop()
	g.Must(labtest.Equal(atClient.early.Load(), 0))
	g.verdictsAreThePolicys()
}

// awaitSweep waits until a node is rid of the shields that Shunt has left. The stock agent of 2026.2 needs a port to change.
func (g guardedPorts) awaitSweep(n *node, v *guardedVM) {
	g.Helper()
	shielded := func() bool { return strings.Contains(g.flows(n, lab.IntegrationBridge), "priority=106,") }
	if shielded() {
		g.updatePort(v.vm, ports.UpdateOpts{Name: new("changed")})
	}
	g.AwaitThat("the shields are gone", func() error { return labtest.Equal(shielded(), false) })
}

// sameVerdicts goes from Shunt to the stock agent and back.
func (g guardedPorts) sameVerdicts() (allowed []flow) {
	g.generate(false)
	atClient := g.addSink(g.client.Namespace)
	for _, server := range []*guardedVM{g.near, g.far} {
		g.addSink(server.Namespace)
		allowed = append(allowed, g.openFlow(g.client.Namespace, server.ip))
	}
	denied := flow{labtest.Value(g.far.Dial(g.Context(), "udp4", probeAddress(g.client.ip).String()))(g)}
	defer denied.Close()
	g.verdictsAreThePolicys()
	g.handOver(shuntL2, stockL2, allowed, denied, atClient)
	g.handOver(stockL2, shuntL2.unaccelerated(), allowed, denied, atClient)
	g.handOver(shuntL2.unaccelerated(), shuntL2, allowed, denied, atClient)
	for i, n := range g.members {
		g.awaitHits(n, allowed[i].Exchange)
	}
	return allowed
}

func TestPortFirewallsWithoutSecurityGroups(t *testing.T) { newGuardedPorts(t, true).sameVerdicts() }

func TestPortFirewalls(t *testing.T) {
	g := newGuardedPorts(t, false)
	toFar := g.sameVerdicts()[1]
	group := g.far.firewallGroup

	deny := g.prependFirewallRule(group.ingress, model.FirewallRule{Action: model.FirewallDeny, Family: model.IPv4, Source: netip.PrefixFrom(g.client.ip, 32)})
	g.awaitFirewallStatus(group.id, model.FirewallActive)
	if toFar.send(silence) == nil {
		t.Fatal("an accelerated flow goes on although the group that denies it is active")
	}
	g.removeFirewallRule(group.ingress, deny)
	g.awaitFirewallStatus(group.id, model.FirewallActive)
	g.Must(toFar.Exchange())

	g.generate(true)
	g.verdictsAreThePolicys()
	g.Must(labtest.Contains(g.check(g.members[0], shuntL2), "firewall groups would filter 2 of the ports"))

	// A direction without a policy denies all, also after a restart.
	g.updateFirewallGroup(group.id, fields{"ingress_firewall_policy_id": nil})
	g.awaitFirewallStatus(group.id, model.FirewallActive)
	g.crash(g.members[1], shuntL2)
	if toFar.send(silence) == nil {
		t.Fatal("a group without an ingress policy lets a flow in")
	}
	g.updateFirewallGroup(group.id, fields{"ports": []string{}})
	g.awaitFirewallStatus(group.id, model.FirewallInactive)
	g.Must(toFar.Exchange())
}

// Each server's group lets the client in by the API's meaning, but the last one's, which is down.
func TestWhatTheStockAgentIgnoresOfAPortFirewall(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withPortFirewalls, stockL2)
	network, open := s.addNetwork(false, "10.1.0.0/24"), s.addOpenGroup()
	allow := model.FirewallRule{Action: model.FirewallAllow, Family: model.IPv4}
	boot := func(port fields, ingress ...model.FirewallRule) (*vm, firewallGroup) {
		v := s.boot(n, network, open)
		s.leaveDefaultGroup(v.id)
		if port != nil {
			s.request(http.MethodPut, "ports/"+v.id, fields{"port": port}, nil)
		}
		group := s.addFirewallGroup(append(ingress, allow), []model.FirewallRule{allow}, v.id)
		s.awaitFirewallReport(group.id)
		return v, group
	}
	client, _ := boot(nil)
	addressed, _ := boot(nil, model.FirewallRule{Action: model.FirewallDeny, Family: model.IPv4, Source: netip.MustParsePrefix("192.0.2.0/24")})
	disabled, _ := boot(nil, model.FirewallRule{Action: model.FirewallDeny, Family: model.IPv4, Disabled: true})
	insecure, _ := boot(fields{"port_security_enabled": false, "security_groups": []string{}})
	down, group := boot(nil)
	s.updateFirewallGroup(group.id, fields{"admin_state_up": false})
	s.swap(n, stockL2, stockL2)

	s.talk(client, down)
	blocked := []*vm{addressed, disabled, insecure}
	for _, server := range blocked {
		s.expectBlocked(client.Namespace, probeAddress(server.ip))
	}
	s.Must(labtest.Contains(s.check(n, shuntL2), "has rules with addresses", "has disabled rules", "a port without port security", "is down"))

	s.swap(n, stockL2, shuntL2)
	for _, server := range blocked {
		s.talk(client, server)
	}
	s.expectBlocked(client.Namespace, probeAddress(down.ip))
	s.awaitFirewallStatus(group.id, model.FirewallDown)
}
