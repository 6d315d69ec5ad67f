//go:build e2e

package neutron

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/loader"
)

// firewalls are the options that choose each firewall driver.
var firewalls = map[model.Firewall]string{model.OVSFirewall: "", model.HybridFirewall: withHybrid}

// pinger sends ICMP echo requests, one at a time.
type pinger struct {
	conn     *net.IPConn
	sequence uint16
}

func (s site) addPinger(from *lab.Namespace, to netip.Addr) *pinger {
	s.Helper()
	p := &pinger{conn: labtest.Value(from.Dial(s.Context(), "ip4:icmp", to.String()))(s).(*net.IPConn)}
	s.Cleanup(func() { p.conn.Close() })
	s.AwaitThat(fmt.Sprintf("%s answers a ping from %s", to, from.Name), func() error { return p.ping(silence) })
	return p
}

func (p *pinger) ping(limit time.Duration) error {
	p.sequence++
	request := gopacket.NewSerializeBuffer()
	if err := errors.Join(p.conn.SetDeadline(time.Now().Add(limit)), gopacket.SerializeLayers(request,
		gopacket.SerializeOptions{ComputeChecksums: true},
		&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0), Id: 1, Seq: p.sequence},
	)); err != nil {
		return err
	}
	if _, err := p.conn.Write(request.Bytes()); err != nil {
		return err
	}
	for packet := make([]byte, 128); ; {
		size, _, err := p.conn.ReadFrom(packet)
		if err != nil {
			return fmt.Errorf("ping %d to %s: %w", p.sequence, p.conn.RemoteAddr(), err)
		}
		var reply layers.ICMPv4
		if reply.DecodeFromBytes(packet[:size], gopacket.NilDecodeFeedback) == nil &&
			reply.TypeCode.Type() == layers.ICMPv4TypeEchoReply && reply.Seq == p.sequence {
			return nil
		}
	}
}

// traffic is a set of exchanges that are each repeated every 10 ms.
type traffic struct {
	site
	done   atomic.Int64
	stops  []func()
	broken atomic.Pointer[error]
}

func (t *traffic) repeat(exchange func() error) {
	t.stops = append(t.stops, t.Background(func(ctx context.Context) {
		pace := time.NewTicker(10 * time.Millisecond)
		defer pace.Stop()
		for ; ctx.Err() == nil; <-pace.C {
			if err := exchange(); err != nil {
				err = fmt.Errorf("at %s: %w", time.Now().Format(time.TimeOnly), err)
				t.broken.CompareAndSwap(nil, &err)
				return
			}
			t.done.Add(1)
		}
	}))
}

// end waits for the exchanges that are under way, and fails the test if any has failed.
func (t *traffic) end(what string) {
	t.Helper()
	for _, stop := range t.stops {
		stop()
	}
	if err := t.broken.Load(); err != nil {
		t.Fatalf("%s: %v", what, *err)
	}
	t.Logf("%s: %d in all", what, t.done.Load())
}

// leases reads the pinned maps, because no agent may be there to ask.
func (s site) leases(n *node) int {
	s.Helper()
	inspector := labtest.Value(loader.Inspect(n.Path(model.DefaultPinPath)))(s)
	defer inspector.Close()
	return len(labtest.Value(inspector.Flows())(s))
}

// A takeover is two nodes that start under the stock agents. The router and one VM are on the gateway, and a VM with
// a floating IP is on the other node.
type takeover struct {
	site
	gateway, compute *node
	router           string
	near, far        *vm
	floating         netip.Addr
	// revoke takes away the near VM's permission to receive UDP.
	revoke func()
}

func newTakeover(t *testing.T, options string) takeover {
	t.Helper()
	o := takeover{site: newSite(t)}
	o.gateway, o.compute = o.addNodeWith(options+withMetadataProxy), o.addNodeWith(options)
	o.launchAgents(stockL2, stockL3)
	o.populate()
	return o
}

// populate makes the router and the VMs, once the agents have been started.
func (o *takeover) populate() {
	o.Helper()
	network, group := o.addNetwork(false, "10.1.0.0/24", "2001:db8:1::/64"), o.addGroup()
	o.allow(group, rules.CreateOpts{Protocol: rules.ProtocolTCP, PortRangeMin: probePort, PortRangeMax: probePort})
	o.allow(group, rules.CreateOpts{Protocol: rules.ProtocolICMP})
	udp := o.addGroup()
	o.revoke = o.allow(udp, rules.CreateOpts{Protocol: rules.ProtocolUDP, RemoteGroupID: group})
	o.awaitAlive(o.gateway, stockL2)
	o.awaitAlive(o.gateway, stockL3)
	o.awaitAlive(o.compute, stockL2)
	o.router = o.addRouter(network).ID
	o.near, o.far = o.boot(o.gateway, network, group, udp), o.boot(o.compute, network, group)
	f := o.addFloatingIP(o.far.id)
	o.awaitFloatingIPStatus(f, "ACTIVE")
	o.floating = f.ip
	o.serve(o.Outside, outsideName)
}

// daemons waits until the router has its metadata proxy and its radvd, and returns their process ids.
func (o takeover) daemons() (listed string) {
	o.Helper()
	o.AwaitThat("the router's daemons run", func() error {
		listed, _ = o.Try(o.gateway.Namespace, "pgrep", "-l", "-x", "haproxy|radvd")
		return errors.Join(labtest.Equal(strings.Count(listed, "haproxy"), 1), labtest.Equal(strings.Count(listed, "radvd"), 2))
	})
	return listed
}

// startPings has a ping under way across VXLAN and to the floating IP, and lets none be lost.
func (o takeover) startPings() (*traffic, []*pinger) {
	o.Helper()
	pings := &traffic{site: o.site}
	pingers := []*pinger{o.addPinger(o.near.Namespace, o.far.ip), o.addPinger(o.Outside, o.floating)}
	for _, p := range pingers {
		pings.repeat(func() error { return p.ping(patience / 4) })
	}
	return pings, pingers
}

// watchRollback is for the start of the stock agents, which may drop packets by themselves. It logs a lost ping, and
// allows only a short silence.
func (o takeover) watchRollback(pingers []*pinger) *traffic {
	const longestSilence = 10 * time.Second
	pings := &traffic{site: o.site}
	for _, p := range pingers {
		answered := time.Now()
		pings.repeat(func() error {
			err := p.ping(silence)
			if errors.Is(err, os.ErrDeadlineExceeded) && time.Since(answered) < longestSilence {
				o.Logf("at %s: %v", time.Now().Format(time.TimeOnly), err)
				return nil
			}
			answered = time.Now()
			return err
		})
	}
	return pings
}

// awaitStockFlows waits until the stock agent has swept Shunt's flows. It does not look into the tables that only Shunt
// uses, so those have to be out of any packet's reach. The agent of 2026.2 sweeps only when a port has changed since it
// started, so the node's VM is renamed.
func (o takeover) awaitStockFlows(n *node) {
	o.Helper()
	resident := map[*node]*vm{o.gateway: o.near, o.compute: o.far}[n]
	var renamed time.Time
	const own = `(5|6|32|33|57|95|96|97|98)\b`
	inOwn, leadsToOwn := regexp.MustCompile(`.*, table=`+own+`.*`), regexp.MustCompile(`.*(goto_table:|resubmit\(,|[(,]table=)`+own+`.*`)
	o.AwaitThat("no packet meets Shunt's flows on "+n.Name, func() error {
		if time.Since(renamed) > 5*time.Second {
			renamed = time.Now()
			o.updatePort(resident, ports.UpdateOpts{Name: new(renamed.Format(time.TimeOnly))})
		}
		flows := o.Command(n.Namespace, "ovs-ofctl", "-O", "OpenFlow13", "dump-flows", lab.IntegrationBridge)
		others := inOwn.ReplaceAllString(flows, "")
		for _, left := range inOwn.FindAllString(flows, -1) {
			if cookie := strings.Fields(left)[0]; strings.Contains(others, cookie) {
				return fmt.Errorf("flows with %s are left:\n%s", cookie, flows)
			}
		}
		return labtest.Equal(leadsToOwn.FindString(others), "")
	})
}

// connect opens a connection across VXLAN, and one each way through the floating IP.
func (o takeover) connect(connections *traffic) {
	o.Helper()
	connections.repeat(o.talk(o.near, o.far).Exchange)
	connections.repeat(o.reach(o.Outside, probeAddress(o.floating), o.far.id, lab.OutsideAddress.Addr()).Exchange)
	connections.repeat(o.reach(o.far.Namespace, outsideProbe, outsideName, o.floating).Exchange)
}

func (o takeover) stopAgents(l2, l3 program) {
	o.Helper()
	agents := []*lab.Process{o.gateway.running[l2], o.gateway.running[l3], o.compute.running[l2]}
	// A stock agent takes seconds to end, so they all get the signal first.
	for _, agent := range agents {
		o.Must(agent.Signal(syscall.SIGTERM))
	}
	for _, agent := range agents {
		ctx, cancel := context.WithTimeout(o.Context(), map[bool]time.Duration{true: stockStopTimeout, false: patience}[l2.shunt == ""])
		_, err := agent.Wait(ctx)
		cancel()
		if err != nil && l2.shunt != "" {
			o.Fatal(err)
		}
		agent.Kill()
	}
}

func (o takeover) launchAgents(l2, l3 program) {
	o.Helper()
	o.start(o.gateway, l2)
	o.start(o.gateway, l3)
	o.start(o.compute, l2)
}

func (o takeover) startAgents(l2, l3 program) {
	o.Helper()
	o.launchAgents(l2, l3)
	o.awaitSync(o.gateway, l2)
	o.awaitSync(o.gateway, l3)
	o.awaitSync(o.compute, l2)
}

// awaitAcceleration waits until both VMs and the router have hits.
func (o takeover) awaitAcceleration() {
	o.Helper()
	const enough = 100
	o.AwaitThat("the connections are accelerated", func() error {
		hits := map[string]uint64{}
		for _, n := range []*node{o.gateway, o.compute} {
			for _, port := range labtest.Value(n.SwitchStatus(o.Context()))(o).Ports {
				hits[string(port.ID)] = port.Hits
			}
		}
		for _, router := range labtest.Value(o.gateway.RoutingStatus(o.Context()))(o).Routers {
			hits[string(router.ID)] = router.Hits
		}
		if near, far, router := hits[o.near.id], hits[o.far.id], hits[o.router]; min(near, far, router) < enough {
			return fmt.Errorf("the VMs have %d and %d hits, and the router %d", near, far, router)
		}
		return nil
	})
}

func (o takeover) test(untilIdle bool) {
	connections := &traffic{site: o.site}
	o.connect(connections)
	daemons := o.daemons()
	pings, pingers := o.startPings()

	o.Log("Shunt takes over")
	o.stopAgents(stockL2, stockL3)
	o.startAgents(shuntL2.unaccelerated(), shuntL3.unaccelerated())
	o.connect(connections)

	o.Log("Shunt accelerates")
	o.stopAgents(shuntL2.unaccelerated(), shuntL3.unaccelerated())
	o.startAgents(shuntL2, shuntL3)
	o.awaitAcceleration()
	o.connect(connections)
	o.addSink(o.near.Namespace)
	datagrams := o.openFlow(o.far.Namespace, o.near.ip)
	o.awaitHits(o.gateway, datagrams.Exchange)

	o.Log("Shunt stops, and leaves its programs attached")
	o.stopAgents(shuntL2, shuntL3)
	o.AwaitThat("the programs still grant leases", func() error { return labtest.Equal(min(o.leases(o.gateway), o.leases(o.compute)) > 0, true) })
	pings.end("pings before the stock agents start")
	o.Must(labtest.Equal(o.daemons(), daemons))

	o.Log("the stock agents return")
	pings = o.watchRollback(pingers)
	o.startAgents(stockL2, stockL3)
	o.AwaitThat("the stock agent has been through the router", func() error {
		return labtest.Equal(labtest.Contains(o.gateway.running[stockL3].Log(), "Finished a router update for "+o.router) == nil, true)
	})
	o.awaitStockFlows(o.gateway)
	o.awaitStockFlows(o.compute)
	o.connect(connections)

	o.Log("what the stock agent revokes, the programs let go")
	o.expectRevocation(datagrams)

	if untilIdle {
		o.AwaitThat("the programs are idle", func() error { return labtest.Equal(o.leases(o.gateway)+o.leases(o.compute), 0) })
		o.connect(connections)
	}
	pings.end("pings after the stock agents start")
	for _, p := range pingers {
		o.Must(p.ping(patience / 4))
	}
	connections.end("exchanges over TCP")
}

// expectRevocation revokes a flow, and keeps it busy until it is no longer answered.
func (o takeover) expectRevocation(f flow) {
	o.Helper()
	o.AwaitThat("the flow is answered", func() error { return f.send(silence) })
	o.revoke()
	o.AwaitThat("the flow is cut", func() error {
		for range 20 {
			if f.send(silence) != nil {
				return nil
			}
		}
		return errors.New("it is still answered")
	})
}
