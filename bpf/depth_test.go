package bpf

import (
	"testing"

	"github.com/cilium/ebpf/asm"
)

// Linux 6.1 rounds each function's stack up to 32 bytes, even an empty one, before it adds up a chain of calls. Newer
// kernels are less strict, and load programs that it refuses.
func TestEveryChainOfCallsFitsTheStackOfLinux61(t *testing.T) {
	spec, err := LoadShunt()
	if err != nil {
		t.Fatal(err)
	}
	for name, program := range spec.Programs {
		frames, callees := map[string]int{}, map[string][]string{}
		var function string
		for i, ins := range program.Instructions {
			if ins.Symbol() != "" {
				function = ins.Symbol()
			}
			depth := 1
			switch class := ins.OpCode.Class(); {
			case ins.IsFunctionCall():
				callees[function] = append(callees[function], ins.Reference())
			case class.IsStore() && ins.Dst == asm.RFP:
				depth = -int(ins.Offset)
			case class.IsALU() && ins.Src == asm.RFP:
				depth = -int(program.Instructions[i+1].Constant) // The next instruction adds the offset.
			}
			frames[function] = max(frames[function], depth)
		}
		var needs func(string) int
		needs = func(function string) (deepest int) {
			for _, callee := range callees[function] {
				deepest = max(deepest, needs(callee))
			}
			return (frames[function]+31)/32*32 + deepest
		}
		if bytes := needs(name); bytes > stackSize {
			t.Errorf("%s needs %d bytes of stack; its functions have %v", name, bytes, frames)
		}
	}
}
