package l3

import (
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/test/rpctest"
)

func TestNodeGetsItsPartOfADistributedRouter(t *testing.T) {
	var (
		ha        = []string{`"ha": false`, `"ha": true`}
		migrating = []string{`"dest_host": null`, `"dest_host": "node3"`}
		unbound   = []string{`"host": "node1"`, `"host": "FLOATING_IP_HOST_NEEDS_BINDING", "dvr_snat_bound": true`}
	)
	placements := map[model.Placement]string{model.PlacedLocally: "local", model.PlacedAhead: "ahead", model.PlacedCentrally: "central"}
	for name, c := range map[string]struct {
		host  string
		mode  model.AgentMode
		edits []string
		want  string
	}{
		"the VM's node":             {"node1", model.ModeDVR, nil, "fg local"},
		"without external network":  {"node1", model.ModeDVRNoExternal, nil, ""},
		"the SNAT node":             {"node2", model.ModeDVRSNAT, nil, "snat fg"},
		"another network node":      {"node3", model.ModeDVRSNAT, nil, "fg"},
		"a migration's source":      {"node1", model.ModeDVR, migrating, "fg local"},
		"a migration's destination": {"node3", model.ModeDVR, migrating, "fg ahead"},
		"a migration's bystander":   {"node4", model.ModeDVR, migrating, "fg"},
		"unbound, on the SNAT node": {"node2", model.ModeDVRSNAT, unbound, "snat fg central"},
		"unbound, elsewhere":        {"node3", model.ModeDVRSNAT, unbound, "fg"},
		"an HA backup":              {"node3", model.ModeDVRSNAT, append(ha, unbound...), "vrrp snat fg central"},
		"HA, on a compute node":     {"node1", model.ModeDVR, ha, "fg local"},
		"HA, and unscheduled":       {"node2", model.ModeDVRSNAT, append(ha, "_ha_interface", "gone"), "fg"},
	} {
		r, err := routerDecoder{host: c.host, mode: c.mode}.router(rpctest.Captured[*wireRouter](t, "router_distributed", c.edits...))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		var got []string
		if r.VRRP != nil && r.VRRP.Wired {
			got = append(got, "vrrp")
		}
		if r.HostsSNAT {
			got = append(got, "snat")
		}
		if r.AgentGateway != nil {
			got = append(got, "fg")
		}
		for _, floating := range r.FloatingIPs {
			got = append(got, placements[floating.Placement])
		}
		rpctest.Expect(t, name, strings.Join(got, " "), c.want)
		rpctest.Expect(t, name, r.SNATPorts[0].Addresses, []netip.Prefix{netip.MustParsePrefix("10.4.0.39/24")})
	}
	if _, err := (routerDecoder{mode: model.ModeLegacy}).router(rpctest.Captured[*wireRouter](t, "router_distributed")); err == nil {
		t.Error("a legacy agent takes a distributed router")
	}
}

func TestHAStatesReachTheServer(t *testing.T) { synctest.Test(t, testHAStates) }

func testHAStates(t *testing.T) {
	type batch = map[model.RouterID]string
	states := newHAStates()
	take := func(what string, want batch) batch {
		t.Helper()
		got := states.take()
		rpctest.Expect(t, what, got, want)
		return got
	}
	states.set("a", model.HAPrimary)
	states.set("b", model.HABackup)
	first := take("the first states", batch{"a": "active", "b": "standby"})
	states.set("a", model.HABackup)
	states.finish(first, oslo.ErrDisconnected)
	take("a change during a failed call", batch{"a": "standby"})
	time.Sleep(time.Second)
	take("the retry", batch{"b": "standby"})

	states.set("a", model.HAPrimary)
	states.set("b", model.HAPrimary)
	states.set("a", model.HABackup)
	take("only the last of several changes", batch{"a": "standby", "b": "active"})

	states.compare("a", "standby")
	states.compare("b", "standby")
	take("what the server has wrong", batch{"b": "active"})
	states.set("a", model.HANone)
	states.repeat()
	take("after an outage", batch{"b": "active"})
	take("in the end", nil)
}
