package loader

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

const publicZone model.Zone = 3

// crossingRig has a router whose namespace is real, with its NAT rules and its hooks. The test carries frames to and from
// its devices, which are taps, as OVS would.
type crossingRig struct {
	*openingRig
	routerRig routerRig
	// taps has the router's devices, by their MACs.
	taps     map[model.MAC]int
	lastPort uint16
	// selective and policy are what the agent says of the router's rules.
	selective bool
	policy    policy.Router
}

// A side is one end of a routed connection.
type side struct {
	// self is the end as it is, and other its peer as it sees that, behind a MAC of the router.
	self, other endpoint
	// device is zero for an end behind the red network's tunnel.
	device maps.Ifindex
}

// A crossing is a connection through the router. Its first side is the client.
type crossing struct {
	sides [2]side
	port  uint16
	// shifts has what the router adds to each side's port, as the other sees that.
	shifts [2]uint16
}

func newCrossingRig(t *testing.T) *crossingRig {
	roomy := func(settings *model.FastPathSettings) { settings.MaxConnections = 1 << 13 }
	r := &crossingRig{openingRig: newOpeningRig(t, roomy), taps: map[model.MAC]int{}, lastPort: 20000}
	r.routerRig = withRouter(r.rig)
	r.routerRig.public.Zone = publicZone
	r.write(r.routerRig.public)
	r.SetDetour(redZone, true)
	r.SetDetour(blueZone, true)

	must(t, os.MkdirAll(netns.Dir, 0o755))
	must(t, unix.Mount("tmpfs", netns.Dir, "tmpfs", 0, ""))
	t.Cleanup(func() { must(t, errors.Join(r.routerRig.routers.Close(), unix.Unmount(netns.Dir, unix.MNT_DETACH))) })
	router := r.routerRig.router
	router.Gateway.SNAT = true
	must(t, netns.Create(router.ID.Namespace()))
	r.inRouter(func() error {
		return errors.Join(
			r.addTap(router.Interfaces[0].InterfaceDevice(), redGateway, vm1, vm2, open, remote),
			r.addTap(router.Interfaces[1].InterfaceDevice(), blueGateway, blueVM, blueRemote),
			r.addTap(router.Gateway.Device(), external, upstream))
	})
	script := fmt.Sprintf("sysctl net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1; ip route add default via %s", upstream.ip)
	for _, floating := range router.FloatingIPs {
		script += fmt.Sprintf(`
			ip address add %[1]s/32 dev %[3]s
			iptables -t nat -A PREROUTING -d %[1]s -j DNAT --to-destination %[2]s
			iptables -t nat -A POSTROUTING -s %[2]s -o %[3]s -j SNAT --to-source %[1]s`, floating.Address, floating.FixedIP, router.Gateway.Device())
	}
	r.shell(script + "; ip6tables -A FORWARD -m conntrack --ctstate NEW")
	r.inRouter(conntrack.BeLiberal)
	r.update()
	return r
}

func (r *crossingRig) inRouter(work func() error) {
	r.t.Helper()
	must(r.t, InRouter(r.routerRig.router.ID, work))
}

func (r *crossingRig) shell(script string) {
	r.t.Helper()
	r.inRouter(func() error {
		if output, err := exec.Command("sh", "-ec", "PATH=$PATH:/usr/sbin; "+script).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	})
}

func (r *crossingRig) addTap(name string, own endpoint, neighbours ...endpoint) error {
	fd, openErr := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	request, err := unix.NewIfreq(name)
	if err := errors.Join(openErr, err); err != nil {
		return err
	}
	r.t.Cleanup(func() { unix.Close(fd) })
	r.taps[own.mac] = fd
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return err
	}
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	err = errors.Join(netlink.LinkSetHardwareAddr(link, own.mac[:]), netlink.LinkSetUp(link),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: netdev.IPNet(netip.PrefixFrom(own.ip, 24))}),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: netdev.IPNet(netip.PrefixFrom(own.v6().ip, 120)), Flags: unix.IFA_F_NODAD}))
	for _, n := range neighbours {
		for _, ip := range []netip.Addr{n.ip, n.v6().ip} {
			err = errors.Join(err, netlink.NeighAdd(&netlink.Neigh{
				LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: net.HardwareAddr(n.mac[:]),
			}))
		}
	}
	return err
}

// update does what the L3 agent does after a change to the router.
func (r *crossingRig) update() {
	r.t.Helper()
	must(r.t, r.routerRig.routers.Add(Router{Router: r.routerRig.router, Selective: r.selective, Policy: r.policy}))
	r.round()
}

// step runs a subtest, under a new generation of the router.
func (r *crossingRig) step(t *testing.T, name string, test func()) {
	t.Run(name, func(t *testing.T) {
		outer := r.t
		defer func() { r.t = outer }()
		r.t = t
		r.update()
		test()
	})
}

func (r *crossingRig) round() {
	r.t.Helper()
	routers := r.routerRig.routers
	must(r.t, routers.Round(0))
	for _, id := range routers.Untrusted() {
		must(r.t, routers.Import(id))
	}
}

// inRouterTable returns the router's entries for a connection.
func (r *crossingRig) inRouterTable(c crossing) (entries []conntrack.Entry) {
	r.inRouter(func() (err error) {
		var table conntrack.Table
		defer table.Close()
		entries, err = table.Find(func(e conntrack.Entry) bool {
			return e.Original.Source.Port() == c.port || e.Original.Destination.Port() == c.port
		})
		return err
	})
	return entries
}

// crossings has one of each kind of way through the router.
func (r *crossingRig) crossings() map[string][2]side {
	far, viaRed := endpoint{upstream.mac, internet}, func(ip netip.Addr) endpoint { return endpoint{redGateway.mac, ip} }
	local, behindTunnel := side{vm1, viaRed(internet), r.red1}, side{remote, viaRed(internet), 0}
	outside := func(floating netip.Addr) side { return side{far, endpoint{external.mac, floating}, r.nic} }
	red, blue := side{vm2, viaRed(blueVM.ip), r.red2}, side{blueVM, endpoint{blueGateway.mac, vm2.ip}, r.blue2}
	return map[string][2]side{
		"to a floating IP": {outside(floating1), local}, "from a floating IP": {local, outside(floating1)},
		"to another node's floating IP": {outside(floating2), behindTunnel}, "between subnets": {red, blue},
	}
}

func (r *crossingRig) connect(sides [2]side) crossing {
	r.lastPort++
	return crossing{sides: sides, port: r.lastPort}
}

// packets returns what one side sends, and what the other is to get.
func (c crossing) packets(from int, flags string, seq, ack uint32) (in, out packet) {
	ports := [2]uint16{c.port, 5001}
	in = packet{from: c.sides[from].self, to: c.sides[from].other, fromPort: ports[from], port: ports[from^1] + c.shifts[from^1]}
	if flags != "" {
		in = in.withTCP(flags, seq, ack)
	}
	out = hop(in, c.sides[from^1].other, c.sides[from^1].self)
	out.fromPort, out.port = ports[from]+c.shifts[from], ports[from^1]
	return in, out
}

func (r *crossingRig) doorAt(s side) door {
	if s.device == 0 {
		return r.tunnels[&r.red]
	}
	return r.door(bpf.ShuntProgShuntPort, s.device)
}

// pass sends a frame from one side, checks that want comes out at the other, and says whether it was forwarded.
func (r *crossingRig) pass(from side, frame, want []byte) bool {
	r.t.Helper()
	r.OpenFor(9 * time.Second)
	grant(&r.opening.RoutedUntil, 9*time.Second)
	d := r.doorAt(from)
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512), Context: skbContext{Ifindex: uint32(d.device)}}
	verdict, err := d.program.Run(&options)
	must(r.t, err)
	got := options.DataOut
	if verdict != tcRedirect {
		got = r.route(got)
	}
	if !bytes.HasSuffix(got, want) {
		r.t.Fatalf("with verdict %d, the frame\n%x became\n%x, want\n%x\nThe table has %+v", verdict, frame, got, want, r.entries())
	}
	return verdict == tcRedirect
}

// route gives the router a frame, and returns what that sends to a single receiver, or nil.
func (r *crossingRig) route(frame []byte) (out []byte) {
	r.t.Helper()
	const shortestFrame = 60 // A NIC pads to this.
	_, err := unix.Write(r.taps[model.MAC(frame)], frame)
	must(r.t, err)
	for _, tap := range r.taps {
		for {
			buffer := make([]byte, 2000)
			n, err := unix.Read(tap, buffer)
			if err != nil {
				break
			}
			if buffer[0]&1 == 0 {
				out = append(out, buffer[:max(n, shortestFrame)]...)
			}
		}
	}
	return out
}

// play sends moves such as ">S" or "<SA", of which the first is the client's, and says which were forwarded. A move
// without flags is a datagram. before is called with the number of each.
func (r *crossingRig) play(c crossing, story string, before func(int)) []bool {
	r.t.Helper()
	return r.playFrom(0, c, story, before)
}

// playFrom leaves out the moves before the first.
func (r *crossingRig) playFrom(first int, c crossing, story string, before func(int)) (fast []bool) {
	r.t.Helper()
	next := [2]uint32{100, 500}
	for i, move := range strings.Fields(story) {
		from, flags := strings.IndexByte("><", move[0]), move[1:]
		ack := next[from^1]
		if !strings.Contains(flags, "A") {
			ack = 0
		}
		in, out := c.packets(from, flags, next[from], ack)
		if strings.ContainsAny(flags, "SF") {
			next[from]++
		}
		if before != nil {
			before(i)
		}
		if i >= first {
			fast = append(fast, r.pass(c.sides[from], in.bytes(), out.bytes()))
		}
	}
	return fast
}

// paveCrossing earns the paths of both directions, with a connection that the router sees from its start.
func (r *crossingRig) paveCrossing(sides [2]side) {
	r.t.Helper()
	r.paveBy(r.connect(sides))
}

func (r *crossingRig) paveBy(c crossing) {
	r.t.Helper()
	sides := c.sides
	// The first packet's receiver may not have been heard yet.
	for _, from := range []int{0, 1, 0} {
		in, out := c.packets(from, "A", 1, 1)
		if r.pass(sides[from], in.bytes(), out.bytes()) {
			continue
		}
		if to := sides[from^1].device; to != 0 {
			r.sent(to, out)
		} else {
			r.sent(r.uplink, out.through(toPeer))
		}
	}
}

// hintBehindRouter returns the role with which a frame leaves the router.
func (r *crossingRig) hintBehindRouter(frame []byte) fate {
	r.t.Helper()
	router := r.routerRig.router
	for s, program := range r.routerRig.routers.open.routers[router.ID].hooks.stubs {
		for _, port := range router.Interfaces {
			if s.at == tcEgress && s.Name == port.InterfaceDevice() && port.MAC == model.MAC(frame[6:]) {
				return r.sendBy(door{program, r.nic}, frame)
			}
		}
	}
	r.t.Fatalf("no interface sends %x", frame)
	return ""
}
