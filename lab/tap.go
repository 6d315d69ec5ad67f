package lab

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
)

const (
	// maxFrame holds a 64 KiB segment with its Ethernet and virtio headers.
	maxFrame = 1<<16 + 256
	// tapQueue holds a whole TCP window of small frames, so that a relay that is short of CPU loses none.
	tapQueue = 8192
)

// relay copies frames between the taps at the two ends of a cable.
type relay struct {
	taps [2]int
	// files own the descriptors in taps once the relay runs by itself.
	files   []*os.File
	buffer  []byte
	copying sync.WaitGroup
	closed  sync.Once
}

func (c cable) addTaps(mtu int, datapath model.Datapath) (*relay, error) {
	r := &relay{taps: [2]int{-1, -1}, buffer: make([]byte, maxFrame)}
	for i, end := range c {
		err := end.ns.Do(func() (err error) {
			r.taps[i], err = openTap(end.device, datapath == model.KernelDatapath)
			return err
		})
		if err == nil {
			err = end.ns.withLink(end.device, "set the MTU and queue length", func(link netlink.Link) error {
				return errors.Join(end.ns.Netlink.LinkSetMTU(link, mtu), end.ns.Netlink.LinkSetTxQLen(link, tapQueue))
			})
		}
		if err != nil {
			r.close()
			return nil, fmt.Errorf("add tap %s in %s: %w", end.device, end.ns.Name, err)
		}
	}
	return r, nil
}

func openTap(name string, offloads bool) (int, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return -1, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | unix.IFF_TUN_EXCL)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	if err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err == nil && offloads {
		err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|unix.TUN_F_TSO6|unix.TUN_F_TSO_ECN)
	}
	if err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// start copies frames in the background until the relay is closed.
func (r *relay) start() {
	r.files = []*os.File{os.NewFile(uintptr(r.taps[0]), "tap"), os.NewFile(uintptr(r.taps[1]), "tap")}
	for i, from := range r.files {
		r.copying.Go(func() {
			frame := make([]byte, maxFrame)
			for {
				size, err := from.Read(frame)
				if err != nil {
					return
				}
				_, _ = r.files[1-i].Write(frame[:size]) // A tap that is down loses the frame, as a NIC would.
			}
		})
	}
}

func (r *relay) close() {
	r.closed.Do(func() {
		for i, fd := range r.taps {
			if r.files != nil {
				_ = r.files[i].Close()
			} else if fd >= 0 {
				_ = unix.Close(fd)
			}
		}
		r.copying.Wait()
	})
}

// Relay moves the frames that wait on a PolledTap, in both directions, and reports whether there were any. It never
// blocks, and does nothing for other kinds of NIC. Only one goroutine may call it.
func (vm *VM) Relay() (moved bool) {
	if vm.NIC != PolledTap {
		return false
	}
	r := vm.relay
	for i, from := range r.taps {
		for {
			// Go's scheduler is not told of these calls. It would hand the CPU to other threads if they took long.
			size, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(from), uintptr(unsafe.Pointer(&r.buffer[0])), maxFrame)
			if errno != 0 {
				break
			}
			// A tap that is down loses the frame, as a NIC would.
			_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(r.taps[1-i]), uintptr(unsafe.Pointer(&r.buffer[0])), size)
			moved = true
		}
	}
	return moved
}
