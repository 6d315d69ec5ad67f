package loader

import (
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// mappings are arrays that are mapped into memory.
type mappings [][]byte

func mapArray[T any](into *mappings, m *ebpf.Map) ([]T, error) {
	memory, err := unix.Mmap(m.FD(), 0, int(m.MaxEntries()*m.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	*into = append(*into, memory)
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), uintptr(len(memory))/unsafe.Sizeof(*new(T))), nil
}

func (m mappings) unmap() {
	for _, memory := range m {
		_ = unix.Munmap(memory) // Fails only for memory that is not mapped.
	}
}
