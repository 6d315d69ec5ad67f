package loader

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// A passage is a way through the node, on which any number of flows can be made.
type passage struct {
	name string
	// Frames go in by entry. idle is the same door without the program.
	entry, idle door
	// predictor takes the flow's first packet, if entry does not.
	predictor door
	in, out   packet
	// output is zero if the flows get no lease.
	output maps.Ifindex
}

// passages has one for each program, and for each kind of work that it does.
func passages(t testing.TB, maxFlows uint32) (*rig, []passage) {
	r := newRouterRig(t, TC, withUplinkXDP, func(settings *model.FastPathSettings) { settings.MaxFlows = maxFlows })
	r.plugTap()
	userspace := door{load(t, r.settings, XDP).collection.Programs[bpf.ShuntProgShuntXdp], r.red1}
	// Loading has undone what the rig had changed in the node.
	must(t, r.fastPath.writeNode())
	idleTC, idleXDP := door{assemble(t, ebpf.SchedCLS), r.red1}, door{assemble(t, ebpf.XDP), r.red1}
	port, tunnel, inbound := r.door(bpf.ShuntProgShuntPort, r.red1), r.tunnelDoor(), remoteUDP.reply()
	toFloating := packet{from: endpoint{upstream.mac, internet}, to: endpoint{external.mac, floating1}}
	return r.rig, []passage{
		{name: "port/local", entry: port, idle: idleTC, in: localUDP, output: r.red2, out: localUDP},
		{name: "port/vxlan", entry: port, idle: idleTC, in: remoteUDP, output: r.uplink, out: remoteUDP.through(toPeer)},
		{
			name: "port/floating-ip", entry: r.door(bpf.ShuntProgShuntPort, r.nic), idle: idleTC,
			in: toFloating, output: r.red1, out: hop(toFloating, endpoint{redGateway.mac, internet}, vm1),
		},
		{name: "port/miss", entry: port, idle: idleTC, in: packet{from: vm1, to: open}},
		{
			name: "uplink/vxlan", entry: r.door(bpf.ShuntProgShuntUplink, r.uplink), idle: idleTC, predictor: tunnel,
			in: inbound.through(fromPeer), output: r.red1, out: inbound,
		},
		{
			name: "native/vxlan", entry: r.door(bpf.ShuntProgShuntNative, r.uplink), idle: idleXDP, predictor: tunnel,
			in: inbound.through(fromPeer), output: r.red1, out: inbound,
		},
		{name: "tunnel/vxlan", entry: tunnel, idle: r.behindTunnel(idleTC.program, fromPeer), in: inbound, output: r.red1, out: inbound},
		{name: "xdp/vxlan", entry: userspace, idle: idleXDP, in: remoteUDP, output: r.uplink, out: remoteUDP.through(toPeer)},
		{name: "confirm/unnoted", entry: r.door(bpf.ShuntProgShuntConfirm, r.red2), idle: idleTC, in: packet{from: open, to: vm2}},
	}
}

// nth returns the smallest packet of one of many flows like p's. They differ in their port, and in the address at the
// far end: no port has to own that.
func nth(p packet, n int) packet {
	const firstPort, ports = 1024, 1 << 15
	p.size, p.port = 18, uint16(firstPort+n%ports)
	far := &p.to.ip
	if p.from.ip == internet {
		far = &p.from.ip
	}
	address := far.As4()
	address[1] += byte(n / ports)
	*far = netip.AddrFrom4(address)
	return p
}

// open returns a frame of each of count flows, in no order. Those that should hit do.
func (p passage) open(r *rig, count int) (frames [][]byte) {
	const freeNotes = 1024
	confirm := r.door(bpf.ShuntProgShuntConfirm, p.output)
	// Some flows find their bucket full.
	for n := 0; len(frames) < count; n++ {
		if n > 2*count+100 {
			r.t.Fatalf("%d of %d flows hit; misses: %v", len(frames), n, r.counters().MissReasons)
		}
		if n%freeNotes == 0 {
			r.forgetShares()
		}
		frame := nth(p.in, n).bytes()
		if p.output != 0 {
			predictor, first := p.entry, frame
			if p.predictor.program != nil {
				predictor, first = p.predictor, nth(p.out, n).bytes()
			}
			predictor.forwards(r.t, first)
			confirm.forwards(r.t, nth(p.out, n).bytes())
		}
		if p.entry.forwards(r.t, frame) == (p.output != 0) {
			frames = append(frames, frame)
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(count, func(i, j int) { frames[i], frames[j] = frames[j], frames[i] })
	return frames
}

// forgetShares gives every sender its free notes again, as the end of a lease's time does.
func (r *rig) forgetShares() {
	shares := r.fastPath.collection.Maps[bpf.ShuntMapShares]
	keys := make([]uint32, shares.MaxEntries())
	for i := range keys {
		keys[i] = uint32(i)
	}
	_, err := shares.BatchUpdate(keys, make([]bpf.ShuntShare, len(keys)), nil)
	must(r.t, err)
}

func allowedCores(t testing.TB) (cores []int) {
	var allowed unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &allowed))
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores
}

// onCores runs work on each of the cores at once.
func onCores(t testing.TB, cores []int, work func(i int) error) {
	var running sync.WaitGroup
	errs := make([]error, len(cores))
	for i, core := range cores {
		running.Go(func() {
			runtime.LockOSThread() // The thread ends with the goroutine, and its affinity with it.
			var set unix.CPUSet
			set.Set(core)
			if errs[i] = unix.SchedSetaffinity(0, &set); errs[i] == nil {
				errs[i] = work(i)
			}
		})
	}
	running.Wait()
	must(t, errors.Join(errs...))
}

// time returns the nanoseconds that the program adds to a run, over the given number of frames.
func (p passage) time(frames [][]byte, runs int) (float64, error) {
	var busy, idle []time.Duration
	for i := range runs {
		frame := frames[i%len(frames)]
		verdict, took, err := p.entry.knock(frame)
		_, overhead, idleErr := p.idle.knock(frame)
		if err := errors.Join(err, idleErr); err != nil {
			return 0, err
		}
		if redirects(verdict) != (p.output != 0) {
			return 0, fmt.Errorf("packet %d got verdict %d", i, verdict)
		}
		busy, idle = append(busy, took), append(idle, overhead)
	}
	return meanUninterrupted(busy) - meanUninterrupted(idle), nil
}

// meanUninterrupted leaves out the slowest hundredth, which holds the runs that the kernel interrupted.
func meanUninterrupted(times []time.Duration) float64 {
	slices.Sort(times)
	kept := times[:len(times)-len(times)/100]
	var sum time.Duration
	for _, took := range kept {
		sum += took
	}
	return float64(sum) / float64(len(kept))
}

// BenchmarkPrograms reports each program's time per packet. Two cores share one flow, and split many as RSS would.
func BenchmarkPrograms(b *testing.B) {
	const manyFlows = 1 << 16
	cores := allowedCores(b)
	r, all := passages(b, 16*manyFlows)
	for _, p := range all {
		b.Run(p.name, func(b *testing.B) {
			for _, flows := range []int{1, manyFlows} {
				frames := p.open(r, flows)
				for used := 1; used <= min(2, len(cores)); used++ {
					b.Run(fmt.Sprintf("flows=%d/cores=%d", flows, used), func(b *testing.B) {
						shares, times := slices.Collect(slices.Chunk(frames, max(1, flows/used))), make([]float64, used)
						onCores(b, cores[:used], func(i int) (err error) {
							times[i], err = p.time(shares[i%len(shares)], b.N)
							return err
						})
						b.ReportMetric(0, "ns/op")
						b.ReportMetric(slices.Max(times), "ns/packet")
					})
				}
			}
		})
	}
}

// BenchmarkConnections reports the time to open a connection, and that of a hit among a million.
func BenchmarkConnections(b *testing.B) {
	const million = 1_000_000
	r := newOpeningRig(b, func(settings *model.FastPathSettings) { settings.MaxConnections = million })
	p := passage{entry: r.doorOf(vm1.mac), idle: door{assemble(b, ebpf.SchedCLS), r.red1}, output: r.uplink}
	// open returns a frame of each of count connections, in no order. A few find no room.
	open := func(first packet, count int) (frames [][]byte) {
		r.forgetConnections()
		for n := 0; len(frames) < count; n++ {
			if n > 2*count+100 {
				b.Fatalf("%d of %d connections opened", len(frames), n)
			}
			r.OpenFor(9 * time.Second)
			if frame := nth(first, n).bytes(); p.entry.forwards(b, frame) {
				frames = append(frames, frame)
			}
		}
		rand.New(rand.NewPCG(1, 1)).Shuffle(count, func(i, j int) { frames[i], frames[j] = frames[j], frames[i] })
		return frames
	}
	measure := func(name string, frames func(count int) [][]byte) {
		cores := allowedCores(b)
		for used := 1; used <= min(2, len(cores)); used++ {
			b.Run(fmt.Sprintf("%s/cores=%d", name, used), func(b *testing.B) {
				all := frames(used * b.N)
				shares, times := slices.Collect(slices.Chunk(all, len(all)/used)), make([]float64, used)
				r.OpenFor(9 * time.Second)
				onCores(b, cores[:used], func(i int) (err error) {
					times[i], err = p.time(shares[i], b.N)
					return err
				})
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(slices.Max(times), "ns/packet")
			})
		}
	}
	measure("opening", func(count int) [][]byte {
		defer r.forgetConnections()
		return open(remoteUDP.withTCP("S", 1, 0), count)
	})
	flows := open(remoteUDP, million)
	// A flow's first packet after its first second asks for the hand-over, which is no plain hit.
	r.age(2 * time.Second)
	for _, frame := range flows {
		r.OpenFor(9 * time.Second)
		p.entry.forwards(b, frame)
	}
	measure("hit/connections=1000000", func(int) [][]byte { return flows })
}

// sharedEntries returns the values of all maps that are not per CPU, by map and key.
func (r *rig) sharedEntries() map[[2]string][]byte {
	entries := map[[2]string][]byte{}
	for name, kernel := range r.fastPath.collection.Maps {
		if kind := kernel.Type(); kind == ebpf.PerCPUArray || kind == ebpf.RingBuf {
			continue
		}
		if count := int(kernel.MaxEntries()); kernel.Type() == ebpf.Array {
			values := rawValues(kernel, count)
			if n, err := kernel.BatchLookup(new(ebpf.MapBatchCursor), make([]uint32, count), values.Interface(), nil); n != count {
				r.t.Fatal(err)
			}
			for i := range count {
				entries[[2]string{name, strconv.Itoa(i)}] = values.Index(i).Bytes()
			}
			continue
		}
		keys, err := keysOf(kernel)
		must(r.t, err)
		for _, key := range keys {
			entries[[2]string{name, string(key)}], err = kernel.LookupBytes(key)
			must(r.t, err)
		}
	}
	return entries
}

func TestAHitWritesNothingSharedButItsOwnFlow(t *testing.T) {
	r, all := passages(t, 1<<10)
	cores := allowedCores(t)
	for _, p := range all {
		if p.output == 0 {
			continue
		}
		frames := p.open(r, 2)
		before := r.sharedEntries()
		onCores(t, cores, func(int) error {
			_, err := p.time(frames[:1], 100)
			return err
		})
		var written []string
		for entry, value := range r.sharedEntries() {
			if !bytes.Equal(value, before[entry]) {
				written = append(written, entry[0])
			}
		}
		if !slices.Equal(written, []string{bpf.ShuntMapFlows}) {
			t.Errorf("%s: the hits of one flow changed entries of %q, want one of the flow cache", p.name, written)
		}
	}
}
