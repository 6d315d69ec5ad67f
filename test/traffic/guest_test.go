//go:build e2e && guest

package traffic_test

import (
	"testing"

	"shunt/lab"
)

// These are the tests that "make test" repeats on the kernel datapath. The longest come first, so that the guests end
// together.

// Deploying takes most of a minute under emulation, so these share a lab.
func TestKernelSwitch(t *testing.T) {
	c := newCloud(t, redPorts+bystanderPorts, lab.Options{L2Population: true, Lease: longLease, Config: eventsConfig})
	c.step("shown to operators", cloud.shownToOperators)
	c.step("events", cloud.events)
	c.step("firewall", cloud.firewall)
	c.step("bulk transfer", cloud.bulkTransfers)
	c.step("forwarding", cloud.forwarding)
}

func TestKernelRouterFastPath(t *testing.T) { TestRouterFastPath(t) }

func TestKernelConntrack(t *testing.T) { TestConntrack(t) }

// TestRevocationUnderLoad adds a flood of upcalls, which an emulated OVS takes minutes to work off.
func TestKernelRevocationUnderLoad(t *testing.T) {
	newStressCloud(t, lab.Options{}).revocationsUnderLoad((*torrent).awaitFast)
}
