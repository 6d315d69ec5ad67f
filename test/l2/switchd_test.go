//go:build e2e

package l2_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"shunt/agent/ovs"
	"shunt/flows"
	"shunt/lab/labtest"
)

func TestRevalidationIsAwaitedBesideASecondDatapath(t *testing.T) {
	n := newNode(t)
	// A daemon that is killed leaves its control socket behind, which must not be taken for the new one's.
	n.VSwitchd.Kill()
	var err error
	n.VSwitchd, err = n.Start("ovs-vswitchd", "ovs-vswitchd", "--enable-dummy", "-vsyslog:off")
	n.Must(err)
	n.run("ovs-vsctl", "add-br", "br-other", "--", "set", "Bridge", "br-other", "datapath_type=dummy")

	switchd := ovs.NewSwitchd(n.ovsSettings())
	if _, err := switchd.Call(n.Deadline(), "revalidator/wait"); !errors.Is(err, ovs.ErrRefused) {
		t.Fatalf("OVS was expected to refuse the wait, but the error is %v", err)
	}
	n.Must(switchd.AwaitRevalidation(n.Deadline()))
}

func TestForeignFlowsAreThoseNeitherOwnNorLearned(t *testing.T) {
	const bridge, own = "br-other", flows.Cookie(1<<63 | 0xabc)
	n := newNode(t)
	n.run("ovs-vsctl", "add-br", bridge, "--", "set", "Bridge", bridge, "datapath_type="+string(n.Datapath), "fail_mode=secure")
	learned := flows.AllLearned().Value
	for table, cookie := range []flows.Cookie{own, own, own, learned | 1, learned | 2, own + 1, 0} {
		n.run("ovs-ofctl", "add-flow", bridge, fmt.Sprintf("cookie=%#x,table=%d,actions=drop", cookie, table))
	}
	switchd := ovs.NewSwitchd(n.ovsSettings())
	n.Must(labtest.Equal(labtest.Value(switchd.CountFlows(n.Deadline(), bridge, own))(t), 3))
	n.Must(labtest.Equal(labtest.Value(switchd.CountForeignFlows(n.Deadline(), bridge, own))(t), 2))

	n.run("ovs-vsctl", "set", "Bridge", bridge, "protocols=OpenFlow10")
	for _, name := range []string{bridge, "br-missing"} {
		if _, err := switchd.CountFlows(n.Deadline(), name, own); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("a count on %s gives %v", name, err)
		}
	}
}
