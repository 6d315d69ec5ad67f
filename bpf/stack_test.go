package bpf

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// A verifier without the change that came with Linux 6.3 refuses a program that may read stack which it has not
// written. The kernels that the tests run on all have that change, so this test applies the rule itself. It is the
// stricter of the two: it takes every branch, whatever the condition.
func TestNoProgramReadsStackThatItHasNotWritten(t *testing.T) {
	spec, err := LoadShunt()
	if err != nil {
		t.Fatal(err)
	}
	for name, program := range spec.Programs {
		for _, fault := range stackFaults(program.Instructions, spec.Maps) {
			t.Errorf("%s: %s", name, fault)
		}
	}
}

func TestAReadOfUnwrittenStackIsFound(t *testing.T) {
	specs := map[string]*ebpf.MapSpec{"m": {KeySize: 8}}
	lookUp := asm.Instructions{
		asm.LoadMapPtr(asm.R1, 0).WithReference("m"), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -8), asm.FnMapLookupElem.Call(),
	}
	load := asm.Instructions{asm.LoadMem(asm.R0, asm.RFP, -8, asm.DWord)}
	whole, half := asm.StoreMem(asm.RFP, -8, asm.R1, asm.DWord), asm.StoreMem(asm.RFP, -8, asm.R1, asm.Word)
	skip := asm.Instruction{OpCode: asm.JEq.Op(asm.ImmSource), Dst: asm.R1, Offset: 1}
	for _, read := range []asm.Instructions{lookUp, load} {
		for i, write := range []asm.Instructions{{whole}, {half}, {skip, whole}} {
			program := slices.Concat(write, read, asm.Instructions{asm.Return()})
			if faults := stackFaults(program, specs); (len(faults) > 0) != (i > 0) {
				t.Errorf("found %q in\n%v", faults, program)
			}
		}
	}
}

const stackSize = 512

// A pointer leads into the stack or to a map. The zero pointer stands for any other value.
type pointer struct {
	onStack bool
	offset  int
	mapName string
}

// A position is an instruction, with the pointers that a path has brought there.
type position struct {
	at        asm.RawInstructionOffset
	registers [asm.RFP + 1]pointer
	spilled   [stackSize / 8]pointer
}

// facts hold on every path to a position.
type facts struct {
	written [stackSize]bool
	// sizes has the registers that hold a constant. Zero is unknown.
	sizes [asm.RFP + 1]int
}

func (f facts) meet(other facts) facts {
	for i := range f.written {
		f.written[i] = f.written[i] && other.written[i]
	}
	for i := range f.sizes {
		if f.sizes[i] != other.sizes[i] {
			f.sizes[i] = 0
		}
	}
	return f
}

type stackWalk struct {
	position
	facts
	maps map[string]*ebpf.MapSpec
	// fault is what is wrong with the current instruction.
	fault string
}

// stackFaults follows every path through each function of a program.
func stackFaults(program asm.Instructions, specs map[string]*ebpf.MapSpec) []string {
	code, places := map[asm.RawInstructionOffset]*asm.Instruction{}, map[asm.RawInstructionOffset]string{}
	known, faults := map[position]facts{}, map[string]bool{}
	var queue []position
	reach := func(p position, f facts) {
		old, seen := known[p]
		if seen {
			f = f.meet(old)
		}
		if !seen || f != old {
			known[p], queue = f, append(queue, p)
		}
	}
	var function string
	var line fmt.Stringer
	for i := program.Iterate(); i.Next(); {
		if i.Ins.Symbol() != "" || i.Index == 0 {
			function = i.Ins.Symbol()
			start := position{at: i.Offset}
			start.registers[asm.RFP] = pointer{onStack: true, offset: stackSize}
			reach(start, facts{})
		}
		if i.Ins.Source() != nil {
			line = i.Ins.Source()
		}
		code[i.Offset], places[i.Offset] = i.Ins, fmt.Sprintf("%s, at %q", function, line)
	}
	for ; len(queue) > 0; queue = queue[1:] {
		w := stackWalk{position: queue[0], facts: known[queue[0]], maps: specs}
		from := w.at
		for _, w.at = range w.step(code[from]) {
			reach(w.position, w.facts)
		}
		if w.fault != "" {
			faults[places[from]+": "+w.fault] = true
		}
	}
	return slices.Sorted(maps.Keys(faults))
}

// step follows an instruction, and returns those that can come next.
func (w *stackWalk) step(ins *asm.Instruction) []asm.RawInstructionOffset {
	op, next := ins.OpCode, w.at+asm.RawInstructionOffset(ins.Size()/asm.InstructionSize)
	switch class := op.Class(); {
	case op.JumpOp() == asm.Exit:
		return nil
	case op.JumpOp() == asm.Call:
		w.call(ins)
	case class.IsJump():
		targets := []asm.RawInstructionOffset{next + asm.RawInstructionOffset(ins.Offset)}
		if op.JumpOp() != asm.Ja {
			targets = append(targets, next)
		}
		return targets
	case class.IsALU():
		w.compute(ins)
	case class == asm.LdClass:
		w.set(ins.Dst, pointer{mapName: ins.Reference()}, 0)
	case class == asm.LdXClass:
		from, loaded := w.registers[ins.Src], pointer{}
		from.offset += int(ins.Offset)
		w.read(from, op.Size().Sizeof())
		if from.onStack && op.Size() == asm.DWord {
			loaded = w.spilled[from.offset/8]
		}
		w.set(ins.Dst, loaded, 0)
	default:
		to := w.registers[ins.Dst]
		to.offset += int(ins.Offset)
		w.write(to, op.Size().Sizeof())
		if to.onStack && class == asm.StXClass && op.Size() == asm.DWord {
			w.spilled[to.offset/8] = w.registers[ins.Src]
		}
	}
	return []asm.RawInstructionOffset{next}
}

func (w *stackWalk) set(r asm.Register, p pointer, size int) { w.registers[r], w.sizes[r] = p, size }

func (w *stackWalk) compute(ins *asm.Instruction) {
	op, p := ins.OpCode.ALUOp(), w.registers[ins.Dst]
	switch byRegister := op != asm.Swap && ins.OpCode.Source() == asm.RegSource; {
	case op == asm.Mov && byRegister:
		w.set(ins.Dst, w.registers[ins.Src], w.sizes[ins.Src])
	case op == asm.Mov:
		w.set(ins.Dst, pointer{}, int(ins.Constant))
	case p.onStack && op == asm.Add && !byRegister:
		w.registers[ins.Dst].offset += int(ins.Constant)
	case p.onStack || byRegister && w.registers[ins.Src].onStack:
		w.fault = "the test cannot follow this arithmetic on a stack pointer"
	default:
		w.set(ins.Dst, pointer{}, 0)
	}
}

// helpersWithoutMemory are given no pointer into the stack.
var helpersWithoutMemory = []asm.BuiltinFunc{
	asm.FnCsumDiff, asm.FnCsumLevel, asm.FnCsumUpdate, asm.FnGetPrandomU32, asm.FnJiffies64,
	asm.FnKtimeGetCoarseNs, asm.FnKtimeGetNs, asm.FnL3CsumReplace, asm.FnL4CsumReplace, asm.FnRedirect, asm.FnSetHash,
	asm.FnSkbAdjustRoom,
	asm.FnSkbChangeProto, asm.FnSkbChangeTail, asm.FnSkbPullData, asm.FnSkbVlanPop, asm.FnSkbVlanPush, asm.FnTailCall, asm.FnXdpAdjustHead,
}

func (w *stackWalk) call(ins *asm.Instruction) {
	r, m := w.registers, w.maps[w.registers[asm.R1].mapName]
	switch helper := asm.BuiltinFunc(ins.Constant); {
	case !ins.IsBuiltinCall(), slices.Contains(helpersWithoutMemory, helper):
	case m != nil && (helper == asm.FnMapLookupElem || helper == asm.FnMapDeleteElem):
		w.read(r[asm.R2], int(m.KeySize))
	case m != nil && helper == asm.FnMapUpdateElem:
		w.read(r[asm.R2], int(m.KeySize))
		w.read(r[asm.R3], int(m.ValueSize))
	case helper == asm.FnRingbufOutput && w.sizes[asm.R3] != 0:
		w.read(r[asm.R2], w.sizes[asm.R3])
	case helper == asm.FnSkbGetTunnelKey, helper == asm.FnSkbGetTunnelOpt:
		w.write(r[asm.R2], w.sizes[asm.R3])
	case helper == asm.FnSkbStoreBytes && w.sizes[asm.R4] != 0:
		w.read(r[asm.R3], w.sizes[asm.R4])
	case helper == asm.FnSkbLoadBytes:
		w.write(r[asm.R3], w.sizes[asm.R4])
	default:
		w.fault = fmt.Sprintf("the test does not know what this call of %v reads", helper)
	}
	for register := range asm.R6 {
		w.set(register, pointer{}, 0)
	}
}

func (w *stackWalk) read(p pointer, size int) {
	if p.onStack && slices.Contains(w.written[p.offset:p.offset+size], false) {
		w.fault = fmt.Sprintf("%d bytes at fp%d may not have been written", size, p.offset-stackSize)
	}
}

func (w *stackWalk) write(p pointer, size int) {
	for i := p.offset; p.onStack && i < p.offset+size; i++ {
		w.written[i], w.spilled[i/8] = true, pointer{}
	}
}
