//go:build e2e

package traffic_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/bpf"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestUpgrade(t *testing.T) {
	r := newStressRouterLab(t)
	original, relabelled := labtest.Binary(t), r.otherBuild(object.relabel)
	widened, broken := r.otherBuild(object.widenNotes), r.otherBuild(object.breakConfirm)
	r.openTunnel("near", "far")
	r.openTunnel("far", "near")
	r.step("new programs lose no packet", func(r *routerLab) { r.upgrade(relabelled, 0) })
	r.step("nor does a changed map layout", func(r *routerLab) { r.upgrade(widened, 8) })
	r.step("an L3 agent that is upgraded first still revokes", func(r *routerLab) { r.routersFirst(original) })
	r.step("programs that the verifier refuses leave OVS forwarding", func(r *routerLab) { r.refusedPrograms(broken) })
}

func (c cloud) pinnedMap(member *lab.Member, name string) *ebpf.MapInfo {
	c.Helper()
	pinned, err := ebpf.LoadPinnedMap(filepath.Join(member.Path(model.DefaultPinPath), name), nil)
	c.Must(err)
	defer pinned.Close()
	info, err := pinned.Info()
	c.Must(err)
	return info
}

// replace restarts agents from another binary.
func (c cloud) replace(binary string, agents ...*lab.Agent) {
	c.Helper()
	for _, agent := range agents {
		c.Must(agent.Stop(c.Deadline()))
		agent.Binary = binary
		c.Must(agent.Start(c.Deadline()))
	}
	c.Must(c.Sync(c.Deadline()))
}

// switched opens fast flows that cross no router, on one node and between two.
func (r *routerLab) switched() (flows []*flow) {
	r.Helper()
	for _, server := range []string{"spare", "far"} {
		for _, network := range []string{"tcp", "udp"} {
			flows = append(flows, r.connect(network, r.endpoint("near", r.FreshPort()), r.endpoint(server, r.FreshPort())))
		}
	}
	r.wantFast(flows...)
	return flows
}

// replaceAll does so under switched and routed traffic that must lose nothing.
func (r *routerLab) replaceAll(binary string, flows []*flow) {
	r.Helper()
	r.withoutLoss(func() {
		r.during(flows, func() {
			r.replace(binary, r.Here.L2, r.Member("node2").L2)
			r.replace(binary, r.Here.L3)
		})
	})
}

func (r *routerLab) upgrade(binary string, growth uint32) {
	flows := r.switched()
	routed := r.accelerated(r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1"))
	before := r.pinnedMap(r.Here, bpf.ShuntMapNotes)
	r.replaceAll(binary, flows)
	after := r.pinnedMap(r.Here, bpf.ShuntMapNotes)
	if after.ValueSize != before.ValueSize+growth {
		r.Fatalf("a note had %d bytes, and has %d", before.ValueSize, after.ValueSize)
	}
	// A program keeps its maps alive, so the old ones are gone only if no hook still runs it.
	old, _ := before.ID()
	r.Await(func() error {
		left, err := ebpf.NewMapFromID(old)
		if err == nil {
			left.Close()
			return errors.New("the old build's maps are still in use")
		}
		return nil
	})
	r.wantFast(flows...)
	r.accelerated(routed)
}

// routersFirst leaves the old programs at work, with routed leases in maps that the new agent cannot read.
func (r *routerLab) routersFirst(binary string) {
	running := r.Here.L2.Binary
	flood := r.torrent(r.floatingLanes())
	flood.awaitFast()
	r.replace(binary, r.Here.L3)
	r.wantFloatingIPsCut(flood)
	r.replace(running, r.Here.L3)
}

func (r *routerLab) refusedPrograms(binary string) {
	flows := r.switched()
	r.replaceAll(binary, flows)
	for _, member := range r.Members {
		if fast := r.Status(member).FastPath; fast.Enabled || !strings.Contains(fast.Reason, "R9 !read_ok") {
			r.Errorf("the status of %s does not give the verifier's reason: %+v", member.Name, fast)
		}
	}
	// No program of the old build is left to honour a lease.
	datagrams := flows[len(flows)-1]
	flood := r.torrent(r.bothWays(datagrams))
	r.Await(func() error {
		if flood.lanes[0].arrived.Load() == 0 || flood.lanes[1].arrived.Load() == 0 {
			return errors.New("OVS does not forward")
		}
		return nil
	})
	flood.wantCut(r.switchReporters(), func() { r.Edit(func(f *topology.File) { f.SecurityGroup("open").Rules = nil }) })
}
