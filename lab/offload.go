package lab

import (
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// disableOffloads makes a device's frames complete and of wire size. The userspace datapath fills in no checksums
// and splits no segments, and XDP cannot see a VLAN tag that travels beside the frame.
func disableOffloads(device string) error {
	// The flags of ETHTOOL_SFLAGS are LRO, hashing, filtering and the offload of 802.1Q tags.
	for _, command := range []uint32{unix.ETHTOOL_STXCSUM, unix.ETHTOOL_SGRO, unix.ETHTOOL_SFLAGS} {
		if err := ethtool(device, &struct{ command, data uint32 }{command: command}); err != nil {
			return err
		}
	}
	return disableFeature(device, "tx-vlan-stag-hw-insert")
}

// disableFeature takes a name as `ethtool --show-features` prints it, since the numbers differ between kernels.
func disableFeature(device, name string) error {
	const featureNames, maxFeatures = 4, 256
	names := struct {
		command, set, count uint32
		text                [maxFeatures][32]byte
	}{command: unix.ETHTOOL_GSTRINGS, set: featureNames}
	if err := ethtool(device, &names); err != nil {
		return err
	}
	bit := slices.IndexFunc(names.text[:names.count], func(text [32]byte) bool { return unix.ByteSliceToString(text[:]) == name })
	if bit < 0 {
		return fmt.Errorf("the kernel has no feature %s", name)
	}
	change := struct {
		command, count uint32
		blocks         [maxFeatures / 32]struct{ chosen, enabled uint32 }
	}{command: unix.ETHTOOL_SFEATURES, count: (names.count + 31) / 32}
	change.blocks[bit/32].chosen = 1 << (bit % 32)
	return ethtool(device, &change)
}

func ethtool[T any](device string, command *T) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request := struct {
		name    [unix.IFNAMSIZ]byte
		command *T
		_       [16]byte
	}{command: command}
	copy(request.name[:], device)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}
