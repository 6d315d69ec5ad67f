// Package offload reads and switches the features of a network device, under the names that the kernel gives them.
package offload

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// featureNames is the kernel's ETH_SS_FEATURES.
	featureNames = 4
	nameWords    = 8
	// A device's features come in blocks of one word's worth.
	blockSize = 32
)

// Active returns the features that are on.
func Active(device string) (active []string, err error) {
	// Each block says which features are available, requested, active and fixed.
	const blockWords, activeWord = 4, 2
	names, err := allNames(device)
	if err != nil {
		return nil, err
	}
	blocks := len(names)/blockSize + 1
	state, err := ask(device, blocks*blockWords, unix.ETHTOOL_GFEATURES, uint32(blocks))
	if err != nil {
		return nil, err
	}
	for bit, name := range names {
		if state[bit/blockSize*blockWords+activeWord]>>(bit%blockSize)&1 != 0 {
			active = append(active, name)
		}
	}
	return active, nil
}

// Switch asks for features to be on or off. The kernel leaves those that the device cannot change.
func Switch(device string, on bool, features ...string) error {
	names, err := allNames(device)
	if err != nil {
		return err
	}
	// Each block says which features are meant, and which of them are to be on.
	blocks := (len(names) + blockSize - 1) / blockSize
	change := make([]uint32, 2*blocks)
	for _, feature := range features {
		bit := slices.Index(names, feature)
		if bit < 0 {
			return fmt.Errorf("the kernel knows no feature %q", feature)
		}
		if change[bit/blockSize*2] |= 1 << (bit % blockSize); on {
			change[bit/blockSize*2+1] |= 1 << (bit % blockSize)
		}
	}
	_, err = ask(device, 0, slices.Concat([]uint32{unix.ETHTOOL_SFEATURES, uint32(blocks)}, change)...)
	return err
}

// allNames returns the names of the features in the order of their bits.
func allNames(device string) (names []string, err error) {
	count, err := ask(device, 1, unix.ETHTOOL_GSSET_INFO, 0, 1<<featureNames, 0)
	if err != nil {
		return nil, err
	}
	text, err := ask(device, int(count[0])*nameWords, unix.ETHTOOL_GSTRINGS, featureNames, count[0])
	if err != nil {
		return nil, err
	}
	for words := range slices.Chunk(text, nameWords) {
		name, err := binary.Append(nil, binary.NativeEndian, words)
		if err != nil {
			return nil, err
		}
		names = append(names, unix.ByteSliceToString(name))
	}
	return names, nil
}

// ask makes an ethtool request, and returns the words that the kernel has put after it.
func ask(device string, answerWords int, request ...uint32) ([]uint32, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)
	buffer := slices.Concat(request, make([]uint32, answerWords))
	call := struct {
		name   [unix.IFNAMSIZ]byte
		buffer *uint32
		_      [16]byte
	}{buffer: &buffer[0]}
	copy(call.name[:], device)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&call))); errno != 0 {
		return nil, fmt.Errorf("reach the offload features of %s: %w", device, errno)
	}
	return buffer[len(request):], nil
}
