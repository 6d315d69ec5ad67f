package loader

import (
	"encoding/binary"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"shunt/bpf"
	"shunt/maps"
)

// A door is a program as frames reach it from one device.
type door struct {
	program *ebpf.Program
	device  maps.Ifindex
}

// knock runs the program once, and returns the time that the kernel measured around it.
func (d door) knock(frame []byte) (verdict uint32, took time.Duration, err error) {
	context, size := unsafe.Pointer(&skbContext{Ifindex: uint32(d.device)}), unsafe.Sizeof(skbContext{})
	if d.program.Type() == ebpf.XDP {
		context, size = unsafe.Pointer(&xdpContext{DataEnd: uint32(len(frame)), Ifindex: uint32(d.device)}), unsafe.Sizeof(xdpContext{})
	}
	// The library's Run keeps the time to itself.
	request := struct {
		program, verdict, frameSize, _ uint32
		frame, _                       unsafe.Pointer
		_, nanoseconds, contextSize, _ uint32
		context                        unsafe.Pointer
	}{program: uint32(d.program.FD()), frameSize: uint32(len(frame)), frame: unsafe.Pointer(&frame[0]), contextSize: uint32(size), context: context}
	for {
		_, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN, uintptr(unsafe.Pointer(&request)), unsafe.Sizeof(request))
		runtime.KeepAlive(d.program)
		if errno == 0 {
			return request.verdict, time.Duration(request.nanoseconds), nil
		}
		if errno != unix.EINTR {
			return 0, 0, errno
		}
	}
}

func redirects(verdict uint32) bool { return verdict == tcRedirect || verdict == xdpRedirect }

// forwards says whether the program redirects the frame.
func (d door) forwards(t testing.TB, frame []byte) bool {
	verdict, _, err := d.knock(frame)
	must(t, err)
	return redirects(verdict)
}

func (r *rig) door(program string, device maps.Ifindex) door {
	return door{r.fastPath.collection.Programs[program], device}
}

// assemble returns a program that follows the instructions, and then does nothing.
func assemble(t testing.TB, kind ebpf.ProgramType, instructions ...asm.Instruction) *ebpf.Program {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: kind, License: "Dual BSD/GPL", Instructions: append(instructions, asm.Mov.Imm(asm.R0, xdpPass), asm.Return()),
	})
	must(t, err)
	t.Cleanup(func() { must(t, program.Close()) })
	return program
}

// before returns a program that follows the instructions, with the packet in R6, and goes on to another.
func (r *rig) before(program *ebpf.Program, instructions ...asm.Instruction) *ebpf.Program {
	next, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	must(r.t, err)
	r.t.Cleanup(func() { must(r.t, next.Close()) })
	must(r.t, next.Put(only, program))
	return assemble(r.t, ebpf.SchedCLS, slices.Concat(asm.Instructions{asm.Mov.Reg(asm.R6, asm.R1)}, instructions, asm.Instructions{
		asm.Mov.Reg(asm.R1, asm.R6), asm.LoadMapPtr(asm.R2, next.FD()), asm.Mov.Imm(asm.R3, 0), asm.FnTailCall.Call(),
	})...)
}

// pushTag puts blueVLAN beside the frame. The tag's protocol is in network byte order.
var pushTag = asm.Instructions{asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Imm(asm.R2, 0x0081), asm.Mov.Imm(asm.R3, blueVLAN), asm.FnSkbVlanPush.Call()}

// behindTunnel returns a door that does the part of the VXLAN device: it says through which tunnel a frame came.
func (r *rig) behindTunnel(program *ebpf.Program, through tunnel, more ...asm.Instruction) door {
	// This is struct bpf_tunnel_key. Its addresses change places between setting and getting.
	key, flags := [11]uint32{0: through.vni, 5: uint32(through.tos)}, int32(0)
	for at, end := range map[int]endpoint{1: through.to, 7: through.from} {
		if key[at] = binary.BigEndian.Uint32(end.ip.AsSlice()); end.ip.Is6() {
			_, err := binary.Decode(end.ip.AsSlice(), binary.NativeEndian, key[at:at+4])
			must(r.t, err)
			flags = unix.BPF_F_TUNINFO_IPV6
		}
	}
	const size = 4 * len(key)
	var instructions asm.Instructions
	for i, word := range key {
		instructions = append(instructions, asm.StoreImm(asm.RFP, int16(4*i-size), int64(int32(word)), asm.Word))
	}
	return door{device: r.tunnelDevice(through.kind), program: r.before(program, slices.Concat(instructions, asm.Instructions{
		asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, int32(-size)), asm.Mov.Imm(asm.R3, int32(size)), asm.Mov.Imm(asm.R4, flags),
		asm.FnSkbSetTunnelKey.Call(),
	}, more)...)}
}

func (r *rig) tunnelDoor() door {
	return r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], fromPeer)
}

// leaseByTunnel takes a flow from the peer as far as its first hit on the VXLAN device.
func (r *rig) leaseByTunnel(p packet, output maps.Ifindex) {
	r.t.Helper()
	tunnel := r.tunnelDoor()
	if !tunnel.forwards(r.t, p.bytes()) {
		if r.sent(output, p); !tunnel.forwards(r.t, p.bytes()) {
			r.t.Fatalf("the flow got no lease; misses: %v", r.counters().MissReasons)
		}
	}
}
