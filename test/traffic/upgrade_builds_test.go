//go:build e2e

package traffic_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf/btf"

	"shunt/bpf"
	"shunt/lab/labtest"
)

// An object is the programs' ELF file inside a copy of the shunt binary. Editing it gives another build of Shunt,
// without a C compiler.
type object struct {
	cloud
	elf   *elf.File
	bytes []byte
}

// otherBuild returns the path of a binary whose programs have been edited.
func (c cloud) otherBuild(edit func(object)) string {
	c.Helper()
	original, err := os.ReadFile("../../bpf/shunt_bpfel.o")
	c.Must(err)
	parsed, err := elf.NewFile(bytes.NewReader(original))
	c.Must(err)
	program, err := os.ReadFile(labtest.Binary(c))
	c.Must(err)
	at := bytes.Index(program, original)
	if at < 0 {
		c.Fatal("the binary was not built from this source tree")
	}
	edit(object{c, parsed, program[at:][:len(original)]})
	path := filepath.Join(c.TempDir(), "shunt")
	c.Must(os.WriteFile(path, program, 0o755))
	return path
}

func (o object) section(s *elf.Section) []byte { return o.bytes[s.Offset:][:s.Size] }

// relabel changes a byte of the ELF header that means nothing, and so only the build's identity.
func (o object) relabel() { o.bytes[elf.EI_PAD]++ }

// widenNotes adds a word to the entries of the map "notes", by changing the size that its type has in the BTF.
func (o object) widenNotes() {
	o.Helper()
	spec, err := bpf.LoadShunt()
	o.Must(err)
	value := spec.Maps[bpf.ShuntMapNotes].Value.(*btf.Struct)
	section, order := o.section(o.elf.Section(".BTF")), binary.LittleEndian
	var header struct{ Magic, Size, TypesAt, TypesSize, NamesAt uint32 }
	_, err = binary.Decode(section, order, &header)
	o.Must(err)
	name := bytes.Index(section[header.Size+header.NamesAt:], []byte("\x00"+value.Name+"\x00")) + 1
	const structKind = 4
	record, err := binary.Append(nil, order, [...]uint32{uint32(name), structKind<<24 | uint32(len(value.Members)), value.Size})
	o.Must(err)
	at := bytes.Index(section, record)
	if at < 0 {
		o.Fatalf("the BTF has no struct %s", value.Name)
	}
	order.PutUint32(section[at+8:], value.Size+8)
}

// breakConfirm has the confirming program begin by reading a register that holds nothing, which the verifier refuses.
func (o object) breakConfirm() {
	o.Helper()
	symbols, err := o.elf.Symbols()
	o.Must(err)
	entry := symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == bpf.ShuntProgShuntConfirm })]
	const move = 0xbf
	copy(o.section(o.elf.Sections[entry.Section])[entry.Value:], []byte{move, 9 << 4, 0, 0, 0, 0, 0, 0})
}
