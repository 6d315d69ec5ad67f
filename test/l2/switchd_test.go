//go:build e2e

package l2_test

import (
	"errors"
	"testing"

	"shunt/agent/ovs"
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
