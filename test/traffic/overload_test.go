//go:build e2e && guest

package traffic_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/lab"
)

// An overloaded OVS keeps only its busy flows, and may set up no other. A real flood would leave an emulated sender too
// little time to be busy, so here OVS's handlers are stopped, and it is told to keep flows for less than a lease.
func TestKernelABusyFlowOutlastsLostUpcalls(t *testing.T) {
	const lease, maxIdle = 6 * time.Second, 2 * time.Second
	c := newStressCloud(t, lab.Options{Lease: lease})
	client, near := c.VM("client"), c.VM("near")
	c.knows(client, near)
	c.knows(near, client)
	busy := c.open("udp", "near")
	c.wantFast(busy)
	c.during([]*flow{busy}, func() {
		time.Sleep(lease) // OVS learns of the flow by a renewal.
		defer c.stopThreads(c.Here.VSwitchd, "handler")()
		flood := c.torrent(nil)
		flood.upcallers.Store(new(c.upcallers("red-client")))
		c.Await(func() error {
			if report := c.Command(c.Here.Namespace, "ovs-appctl", "dpctl/show"); strings.Contains(report, "lost:0") {
				return fmt.Errorf("OVS has lost no upcall:\n%s", report)
			}
			return nil
		})
		flood.stop()
		time.Sleep(time.Second) // The agent has to notice that.
		c.Command(c.Here.Namespace, "ovs-vsctl", "set", "Open_vSwitch", ".", fmt.Sprint("other_config:max-idle=", maxIdle.Milliseconds()))
		time.Sleep(2 * lease)
		before := c.hits()
		time.Sleep(lease / 2)
		if c.hits() == before {
			c.Error("the flow is not accelerated")
		}
	})
}

// knows gives a VM a neighbour that it need never ask for.
func (c cloud) knows(vm, neighbour *lab.VM) {
	c.Helper()
	link, err := vm.Link(lab.GuestNIC)
	c.Must(err)
	c.Must(vm.Netlink.NeighSet(&netlink.Neigh{
		LinkIndex: link.Attrs().Index, IP: neighbour.IPv4().AsSlice(), HardwareAddr: neighbour.MAC[:], State: netlink.NUD_PERMANENT,
	}))
}

// stopThreads stops those of a process's threads whose names have a prefix. The caller's goroutine must resume them.
func (c cloud) stopThreads(process *lab.Process, prefix string) (resume func()) {
	c.Helper()
	runtime.LockOSThread()
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", process.PID()))
	c.Must(err)
	var stopped []int
	for _, thread := range threads {
		if name, _ := os.ReadFile(thread + "/comm"); !strings.HasPrefix(string(name), prefix) {
			continue
		}
		id, err := strconv.Atoi(filepath.Base(thread))
		c.Must(err)
		// A thread that is stopped at work could hold a lock which the others need.
		c.Await(func() error {
			c.Must(unix.PtraceSeize(id))
			c.Must(unix.PtraceInterrupt(id))
			_, err := unix.Wait4(id, nil, unix.WALL, nil)
			c.Must(err)
			call, err := os.ReadFile(thread + "/syscall")
			c.Must(err)
			if number, _, _ := strings.Cut(string(call), " "); number == strconv.Itoa(unix.SYS_POLL) || number == strconv.Itoa(unix.SYS_RESTART_SYSCALL) {
				return nil
			}
			c.Must(unix.PtraceDetach(id))
			return fmt.Errorf("thread %d is at work: %s", id, call)
		})
		stopped = append(stopped, id)
	}
	if len(stopped) == 0 {
		c.Fatalf("%s has no thread called %s", process, prefix)
	}
	return func() {
		defer runtime.UnlockOSThread()
		for _, id := range stopped {
			c.Must(unix.PtraceDetach(id))
		}
	}
}
