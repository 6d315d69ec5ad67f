package l2

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

// record returns the calls that a refresh makes, each once.
func (r *switchRig) record(t *testing.T, routine bool) []string {
	var (
		mu    sync.Mutex
		calls = map[string]bool{}
	)
	answer := r.Exchange
	defer func() { r.Exchange = answer }()
	r.Exchange = func(ctx context.Context, request oslo.Request, result any) error {
		mu.Lock()
		name := request.Method
		if args, _ := request.Args.(fields); name == "bulk_pull" {
			name = fmt.Sprint(args["resource_type"], slices.Collect(maps.Keys(args["filter_kwargs"].(map[string][]string))))
		}
		calls[name] = true
		mu.Unlock()
		return answer(ctx, request, result)
	}
	r.refresh(t.Context(), routine)
	r.settle()
	return slices.Sorted(maps.Keys(calls))
}

func TestRefreshAsksForEveryKindOfResource(t *testing.T) {
	c := rpctest.ReadConversation(t, "switch")
	always := []string{
		"AddressGroup[id]", "Port[id]", "Port[security_group_ids]", "QosPolicy[id]", "SecurityGroup[id]", "Subnet[id]", "Trunk[port_id]",
		"get_dvr_mac_address_by_host", "get_dvr_mac_address_list",
	}
	for l2population, more := range map[bool][]string{false: {"tunnel_sync"}, true: {"shunt_flush", "update_device_list"}} {
		r := settledSwitch(t, c, model.OVSFirewall, l2population)
		rpctest.Expect(t, "the calls of a frequent refresh", r.record(t, false), always)
		rpctest.Expect(t, "the calls of a routine one", r.record(t, true), slices.Sorted(slices.Values(slices.Concat(always, more, []string{"Network[id]"}))))
	}
}

func TestLargeGroupIsPulledOnlyIfItsAddressesDiffer(t *testing.T) {
	const first, last = 100, 100 + smallGroup
	r := newSwitchRig(t, model.OVSFirewall, true)
	r.set(model.PortID(rpctest.UUID(vm)), model.PortPlugged)
	var (
		members []rpc.Object
		listed  [][2]any
	)
	for id := first; id <= last; id++ {
		members = append(members, portObject(id, 1, "there", "ACTIVE", clients))
		listed = append(listed, [2]any{fmt.Sprint("10.0.0.", id), nil})
	}
	r.flush()
	for _, answer := range []struct {
		kind    *cache.Kind
		objects []rpc.Object
	}{
		{cache.PortQuery, []rpc.Object{portObject(vm, 1, "node1", "DOWN", web)}},
		{cache.GroupQuery, []rpc.Object{webObject(1, fromClients)}},
		{cache.MembersQuery, members},
	} {
		r.view.pulled(answer.kind, r.view.pulls[answer.kind].Take(1), answer.objects, r.cache.Tick())
		r.flush()
	}
	for name, c := range map[string]struct {
		ethertype string
		listed    [][2]any
		err       error
		pulled    bool
	}{
		"the same addresses":  {"IPv4", listed, nil, false},
		"a member has left":   {"IPv4", listed[1:], nil, true},
		"a pair is new":       {"IPv4", append(slices.Clone(listed), [2]any{"10.0.0.100", "02:00:00:00:00:64"}), nil, true},
		"the rule is gone":    {"IPv6", listed, nil, true},
		"the method has gone": {"IPv4", listed, &oslo.RemoteError{Class: "NoSuchMethod"}, true},
	} {
		r.Exchange = func(_ context.Context, request oslo.Request, result any) error {
			rpctest.Expect(t, "devices", request.Args.(fields)["devices"], any([]model.PortID{model.PortID(rpctest.UUID(vm))}))
			reply := fields{"sg_member_ips": fields{rpctest.UUID(clients): fields{c.ethertype: c.listed}}}
			return errors.Join(json.Unmarshal(rpctest.ToJSON(reply), result), c.err)
		}
		r.refresh(t.Context(), true)
		r.drain()
		rpctest.Expect(t, name, r.view.pulls[cache.MembersQuery].Take(1) != nil, c.pulled)
	}
}
