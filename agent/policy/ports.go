package policy

import (
	"math/bits"

	"shunt/agent/model"
)

// PortBlock is the ports whose highest Bits bits are those of First. The zero PortBlock is every port.
type PortBlock struct {
	First uint16
	Bits  uint8
}

// Mask returns the bits that the block's ports share.
func (b PortBlock) Mask() uint16 { return ^(uint16(0xffff) >> b.Bits) }

// Parent returns the block of twice the size around b, which must not be every port.
func (b PortBlock) Parent() PortBlock {
	b.Bits--
	b.First &= b.Mask()
	return b
}

// PortBlocks covers a range with the fewest blocks. A nil range is every port.
func PortBlocks(ports *model.PortRange) (blocks []PortBlock) {
	if ports == nil {
		return []PortBlock{{}}
	}
	for low, end := uint32(ports.Min), uint32(ports.Max)+1; low < end; {
		free := min(bits.TrailingZeros32(low), bits.Len32(end-low)-1)
		blocks = append(blocks, PortBlock{uint16(low), uint8(16 - free)})
		low += 1 << free
	}
	return blocks
}
