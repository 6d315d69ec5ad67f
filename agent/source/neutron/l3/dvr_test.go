package l3

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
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

func TestNeighboursFollowTheServer(t *testing.T) {
	var ports []wireSubnetPort
	if err := json.Unmarshal([]byte(`[
		{"mac_address": "fa:00:00:00:00:01", "fixed_ips": [{"ip_address": "10.0.0.1"}, {"ip_address": "10.9.0.1"}]},
		{"mac_address": "fa:00:00:00:00:02", "fixed_ips": [{"ip_address": "10.0.0.2"}], "allowed_address_pairs": [
			{"ip_address": "10.0.0.1", "mac_address": "fa:00:00:00:00:02"},
			{"ip_address": "10.0.0.3/32", "mac_address": "fa:00:00:00:00:03"},
			{"ip_address": "10.0.0.128/25", "mac_address": "fa:00:00:00:00:02"},
			{"ip_address": "nonsense", "mac_address": "fa:00:00:00:00:02"}]},
		{"mac_address": "fa:00:00:00:00:09", "fixed_ips": [{"ip_address": "10.0.0.9"}], "device_owner": "network:router_interface"}
	]`), &ports); err != nil {
		t.Fatal(err)
	}
	key := tableKey{"port", "subnet", netip.MustParsePrefix("10.0.0.0/24")}
	entries, skipped := decodeNeighbours(ports, key.prefix)
	rpctest.Expect(t, "something is skipped", skipped != nil, true)

	var cache distributedRouters
	ids := []model.RouterID{"r"}
	hear := func(address, mac byte, removed bool) bool {
		return cache.hear("r", key.subnet, arpChange{netip.AddrFrom4([4]byte{10, 0, 0, address}), model.MAC{0xfa, 5: mac}, removed})
	}
	describe := func(routers []*model.Router) (text string) {
		for _, n := range routers[0].Interfaces[0].Neighbours {
			text += fmt.Sprintf("%d=%d ", n.Address.As4()[3], n.MAC[5])
		}
		return text
	}
	answer := []*model.Router{{ID: "r", Distributed: true, Interfaces: []model.RouterPort{{ID: key.port}}}}

	_, fetches := cache.begin(ids)
	table, _ := cache.table(fetches["r"], key)
	hear(2, 2, true)
	hear(4, 4, false)
	cache.load(table, entries)
	rpctest.Expect(t, "with the changes heard while loading", describe(cache.finish(fetches, answer)), "1=1 3=3 4=4 ")

	rpctest.Expect(t, "which changes count", []bool{hear(4, 4, false), hear(4, 5, false), hear(4, 4, true), hear(3, 2, true)},
		[]bool{false, true, false, true})
	known, fetches := cache.begin(ids)
	rpctest.Expect(t, "without a fetch", fmt.Sprint(describe(known), len(fetches)), "1=1 4=5 0")

	for _, notice := range []model.RouterNotice{{Changed: ids}, {Networks: []model.NetworkID{"n"}}, {FullSync: true}} {
		cache.outdate(notice)
		_, fetches = cache.begin(ids)
		_, loaded := cache.table(fetches["r"], key)
		rpctest.Expect(t, "the table is kept", loaded, !notice.FullSync)
		cache.outdate(notice)
		cache.finish(fetches, answer)
		known, fetches = cache.begin(ids)
		rpctest.Expect(t, "routers kept from an overtaken fetch", len(known), 0)
		cache.table(fetches["r"], key)
		cache.finish(fetches, answer)
	}
	rpctest.Expect(t, "related routers to fetch", cache.absent([]model.RouterID{"r", "other"}), []model.RouterID{"other"})
}

func TestHAStatesReachTheServer(t *testing.T) {
	type batch = map[model.RouterID]string
	var states haStates
	now := time.Now().Add(time.Hour)
	take := func(what string, at time.Time, want batch) batch {
		t.Helper()
		got, _ := states.take(at)
		rpctest.Expect(t, what, got, want)
		return got
	}
	states.set("a", model.HAPrimary)
	states.set("b", model.HABackup)
	first := take("the first states", now, batch{"a": "active", "b": "standby"})
	states.set("a", model.HABackup)
	states.failed(first, now.Add(time.Second))
	take("a change during a failed call", now, batch{"a": "standby"})
	take("the retry", now.Add(time.Second), batch{"b": "standby"})

	states.set("a", model.HAPrimary)
	states.set("b", model.HAPrimary)
	states.set("a", model.HABackup)
	take("only the last of several changes", now, batch{"a": "standby", "b": "active"})

	states.compare("a", "standby")
	states.compare("b", "standby")
	take("what the server has wrong", now, batch{"b": "active"})
	states.set("a", model.HANone)
	states.repeat()
	take("after an outage", now, batch{"b": "active"})
	take("in the end", now, nil)
}
