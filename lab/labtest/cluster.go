package labtest

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// Cluster is a cluster as one test or subtest sees it.
type Cluster struct {
	T
	*lab.Cluster
	// Here is the node that the methods look at, unless they are given one. At first it is the topology's first.
	Here *lab.Member
	// lastPort is shared by the subtests, so that none meets another's conntrack entries.
	lastPort *uint16
}

// NewCluster deploys a topology as Deploy does.
func NewCluster(t testing.TB, text string, options lab.Options) Cluster {
	t.Helper()
	return Adopt(t, Deploy(t, text, options))
}

// Adopt is NewCluster for one that is there already, as in Options.BeforeAgents.
func Adopt(t testing.TB, cluster *lab.Cluster) Cluster {
	return Cluster{For(t), cluster, cluster.Members[0], new(uint16(5000))}
}

// Step runs a subtest on the same cluster, and reports whether it has passed.
func (c Cluster) Step(name string, run func(Cluster)) bool {
	return c.Subtest(name, func(t T) { run(Cluster{t, c.Cluster, c.Here, c.lastPort}) })
}

// Stage is a Step that the later ones build on, so its failure ends the test.
func (c Cluster) Stage(name string, run func(Cluster)) {
	if !c.Step(name, run) {
		c.FailNow()
	}
}

// On returns the cluster with another node as Here.
func (c Cluster) On(node string) Cluster {
	c.Here = c.Member(node)
	return c
}

// At returns the namespace of a VM, or of the "outside".
func (c Cluster) At(name string) *lab.Namespace {
	if name == "outside" {
		return c.Outside
	}
	return c.VM(name).Namespace
}

// FreshPort returns a TCP or UDP port above 5000 that has not been used.
func (c Cluster) FreshPort() uint16 {
	*c.lastPort++
	return *c.lastPort
}

// Exec is Command on the node Here. It trims the output.
func (c Cluster) Exec(argv ...string) string {
	c.Helper()
	return strings.TrimSpace(c.Command(c.Here.Namespace, argv...))
}

// Reapply puts what the test has changed in Topology in force.
func (c Cluster) Reapply() {
	c.Helper()
	c.Must(c.Apply(c.Deadline(), c.Topology))
}

// Edit changes the topology and waits until that is in force. The change is undone by undo, or at the test's end.
func (c Cluster) Edit(change func(*topology.File)) (undo func()) {
	c.Helper()
	before := c.Topology
	after := Value(topology.Parse("copy", Value(before.Marshal())(c)))(c)
	change(after)
	c.Must(c.Apply(c.Deadline(), after))
	undone := false
	undo = func() {
		c.Helper()
		if !undone {
			undone = true
			c.Must(c.Apply(c.Deadline(), before))
		}
	}
	c.Cleanup(undo)
	return undo
}

// Announce gives a topology to the L2 agent Here, if that runs, without plugging anything or waiting.
func (c Cluster) Announce(file *topology.File) {
	c.Helper()
	c.Must(c.Here.WriteFile(lab.TopologyPath, string(Value(file.Marshal())(c))))
	if process := c.Here.L2.Process; process != nil {
		c.Must(process.Signal(syscall.SIGHUP))
	}
}

// FastPath moves the kill switch on every node.
func (c Cluster) FastPath(position string) {
	c.Helper()
	c.Must(c.Shunt(c.Deadline(), "fastpath", position))
}

// Status returns that of a node's L2 agent.
func (c Cluster) Status(member *lab.Member) admin.SwitchStatus {
	c.Helper()
	return Value(member.SwitchStatus(c.Deadline()))(c)
}

// AwaitPort waits until the L2 agent Here reports a port in a state.
func (c Cluster) AwaitPort(id model.PortID, state admin.PortState) (port admin.Port) {
	c.Helper()
	c.Await(func() error {
		status, err := c.Here.SwitchStatus(c.Deadline())
		for _, port = range status.Ports {
			if port.ID == id && port.State == state {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("port %s is not %s in %+v", id, state, status.Ports))
	})
	return port
}

// RouterStatus returns what the L3 agent Here says of a router.
func (c Cluster) RouterStatus(id model.RouterID) admin.Router {
	c.Helper()
	status := Value(c.Here.RoutingStatus(c.Deadline()))(c)
	i := slices.IndexFunc(status.Routers, func(router admin.Router) bool { return router.ID == id })
	if i < 0 {
		c.Fatalf("status lacks router %s: %+v", id, status)
	}
	return status.Routers[i]
}
