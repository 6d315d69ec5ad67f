package l3

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

// The conversation's distributed router, and one of its subnets.
const (
	distributedID     = "1d6d4c2c-1a94-405b-ad09-7e33e147ef66"
	distributedSubnet = "3bf8dfe7-fdc4-4e63-ad94-b4ad6674b574"
)

// routerServer holds the routers of the conversation, and the notices that changes to them have caused.
type routerServer struct {
	rpctest.Replay
	routers map[model.RouterID]fields
	// away has the routers that are scheduled to another node.
	away  map[model.RouterID]bool
	ports map[string]*subnetPort
	// untold may overtake each other.
	untold   []rpctest.Message
	lost     bool
	revision int
}

// subnetPort is a port in the distributed router's subnet. Pairs have the last bytes of their address and MAC.
type subnetPort struct {
	address, mac byte
	pairs        map[byte]byte
	up           bool
	vifType      string
}

// fields returns the port as get_ports_by_subnet lists it, or as a push has it if wrap makes versioned objects.
func (p *subnetPort) fields(id string, wrap func(...fields) []fields) fields {
	var pairs []fields
	for address, mac := range p.pairs {
		pairs = append(pairs, fields{"ip_address": fmt.Sprint("10.4.0.", address), "mac_address": model.MAC{2, 5: mac}})
	}
	return fields{
		"id": id, "mac_address": model.MAC{2, 5: p.mac}, "admin_state_up": p.up, "allowed_address_pairs": wrap(pairs...),
		"fixed_ips": wrap(fields{"ip_address": fmt.Sprint("10.4.0.", p.address), "subnet_id": distributedSubnet}),
		"bindings":  wrap(fields{"status": "ACTIVE", "vif_type": p.vifType}),
	}
}

// savePort deletes the port if p is nil, and returns the push.
func (s *routerServer) savePort(id string, p *subnetPort) rpctest.Message {
	if p == nil {
		delete(s.ports, id)
		return rpctest.PushOf(rpc.Port, "deleted", fields{"id": id})
	}
	s.ports[id] = p
	s.revision++
	f := p.fields(id, rpctest.WrapAll)
	f["revision_number"] = s.revision
	return rpctest.PushOf(rpc.Port, "updated", f)
}

// changePort creates, changes or deletes a port. Ports share few addresses, so that their pairs collide.
func (s *routerServer) changePort(t *rapid.T) {
	id := rapid.SampledFrom(append(slices.Sorted(maps.Keys(s.ports)), rpctest.UUID(s.revision))).Draw(t, "port")
	if s.ports[id] != nil && rapid.IntRange(0, 2).Draw(t, "deleted") == 2 {
		s.send(t, s.savePort(id, nil))
		return
	}
	addresses := rapid.ByteRange(50, 53)
	s.send(t, s.savePort(id, &subnetPort{
		address: addresses.Draw(t, "address"), mac: byte(s.revision + 1), up: rapid.Bool().Draw(t, "up"),
		pairs:   rapid.MapOfN(addresses, rapid.ByteRange(200, 202), 0, 2).Draw(t, "pairs"),
		vifType: rapid.SampledFrom([]string{"ovs", "ovs", "ovs", "unbound", "binding_failed"}).Draw(t, "binding"),
	}))
}

func newRouterServer(t rapid.TB, c rpctest.Conversation) *routerServer {
	s := &routerServer{
		Replay: rpctest.Replay{Conversation: c}, routers: map[model.RouterID]fields{}, away: map[model.RouterID]bool{},
		ports: map[string]*subnetPort{},
	}
	var routers []fields
	if err := s.Answer(context.Background(), oslo.Request{Method: "sync_routers"}, &routers); err != nil {
		t.Fatal(err)
	}
	for _, r := range routers {
		s.routers[model.RouterID(r["id"].(string))] = r
	}
	return s
}

func (s *routerServer) exchange(ctx context.Context, request oslo.Request, result any) error {
	list := []fields{}
	switch request.Method {
	case "sync_routers":
		for _, id := range request.Args.(fields)["router_ids"].([]model.RouterID) {
			if s.routers[id] != nil && !s.away[id] {
				list = append(list, s.routers[id])
			}
		}
	case "get_ports_by_subnet":
		for id, p := range s.ports {
			if p.vifType == "ovs" && request.Args.(map[string]string)["subnet_id"] == distributedSubnet {
				list = append(list, p.fields(id, func(plain ...fields) []fields { return plain }))
			}
		}
	default:
		return s.Answer(ctx, request, result)
	}
	return json.Unmarshal(rpctest.ToJSON(list), result)
}

func (s *routerServer) tell(t *rapid.T, method string, args fields) {
	s.send(t, rpctest.Message{Topic: agentTopic, Method: method, Body: rpctest.ToJSON(args)})
}

// send may lose a message, in which case the periodic full sync comes instead.
func (s *routerServer) send(t *rapid.T, m rpctest.Message) {
	copies := rapid.SampledFrom([]int{1, 1, 1, 1, 1, 1, 2, 2, 0}).Draw(t, "copies")
	s.untold, s.lost = append(s.untold, slices.Repeat([]rpctest.Message{m}, copies)...), s.lost || copies == 0
}

// change does what one request to the API might.
func (s *routerServer) change(t *rapid.T) {
	id := rapid.SampledFrom(slices.Sorted(maps.Keys(s.routers))).Draw(t, "router")
	switch r, what := s.routers[id], rapid.IntRange(0, 9).Draw(t, "change"); {
	case what < 4 || what > 7:
		s.changePort(t)
	case what == 4 && s.away[id]:
		s.away[id] = false
		s.tell(t, "router_added_to_agent", fields{"payload": []model.RouterID{id}})
	case what == 4:
		s.away[id] = true
		s.tell(t, "router_removed_from_agent", fields{"payload": fields{"router_id": id}})
	case what == 5 && id != distributedID:
		delete(s.routers, id)
		s.tell(t, "router_deleted", fields{"router_id": id})
	case what == 6:
		s.tell(t, "agent_updated", fields{})
	default:
		r["enable_snat"] = rapid.Bool().Draw(t, "SNAT")
		r["_floatingips"].([]any)[0].(fields)["floating_ip_address"] = fmt.Sprint("203.0.113.", rapid.IntRange(20, 23).Draw(t, "floating IP"))
		s.tell(t, "routers_updated", fields{"routers": []model.RouterID{id}})
	}
}

// The server goes on changing while its notices overtake each other and are repeated, also during the fetches, which
// take any batch of the routers that are due and may fail.
func TestAnyOrderOfRouterNoticesCompilesAsAFreshStart(t *testing.T) {
	c := rpctest.ReadConversation(t, "router")
	rapid.Check(t, func(t *rapid.T) {
		server, r := newRouterServer(t, c), newRouterRig(t, c)
		r.notices = make(chan model.RouterNotice, 100)
		changes, handlers := rapid.IntRange(1, 20).Draw(t, "changes"), r.endpoints()
		step := func() {
			switch {
			case changes > 0 && (len(server.untold) == 0 || rapid.Bool().Draw(t, "the server changes")):
				changes--
				server.change(t)
			case len(server.untold) > 0:
				if err := rpctest.Deliver(handlers, rpctest.TakeAny(t, &server.untold)); err != nil {
					t.Fatal(err)
				}
			case server.lost:
				server.lost = false
				r.notify(t.Context(), model.RouterNotice{FullSync: true})
			}
		}
		busy := func() bool { return changes > 0 || len(server.untold) > 0 || server.lost }
		r.Exchange = func(ctx context.Context, request oslo.Request, result any) error {
			err := server.exchange(ctx, request, result)
			for range rapid.IntRange(0, 2).Draw(t, "steps before the reply") {
				step()
			}
			if busy() && rapid.IntRange(0, 9).Draw(t, "fate") == 9 {
				return oslo.ErrDisconnected
			}
			return err
		}

		have, due := map[model.RouterID]*model.Router{}, slices.Clone(r.ids)
		for busy() || len(due)+len(r.notices) > 0 {
			step()
			for range len(r.notices) {
				notice := <-r.notices
				for _, id := range notice.Removed {
					delete(have, id)
				}
				if due = append(due, notice.Changed...); notice.FullSync {
					due = append(due, r.ids...)
				}
			}
			if len(due) == 0 || busy() && rapid.Bool().Draw(t, "the agent is busy") {
				continue
			}
			due = rapid.Permutation(slices.Compact(slices.Sorted(slices.Values(due)))).Draw(t, "due")
			batch := due[:rapid.IntRange(1, len(due)).Draw(t, "batch")]
			routers, err := r.Routers(t.Context(), batch)
			if err != nil {
				continue
			}
			maps.DeleteFunc(have, func(id model.RouterID, _ *model.Router) bool { return slices.Contains(batch, id) })
			for _, router := range routers {
				have[router.ID] = router
			}
			due = due[len(batch):]
		}

		fresh := newRouterRig(t, c)
		fresh.Exchange = server.exchange
		want, _, err := fresh.compile()
		got, built := r.compileRouters(slices.Collect(maps.Values(have)))
		if err != nil || built != len(have) {
			t.Fatalf("%d of %d routers are built: %v", built, len(have), err)
		}
		rpctest.ExpectSame(t, got, want)
	})
}

// ranked matches the lists of a router whose order has a meaning: the first address is the one for SNAT.
var ranked = regexp.MustCompile(`/(fixed_ips|dns_nameservers)$`)

func TestOrderWithinRepliesDoesNotMatter(t *testing.T) {
	c := rpctest.ReadConversation(t, "router")
	routers := func(t rapid.TB, c rpctest.Conversation) rpctest.Compiled {
		got, built, err := newRouterRig(t, c).compile()
		if built == 0 {
			t.Fatal("no router is built: ", err)
		}
		return got
	}
	want := routers(t, c)
	keep := func(method, path string) bool { return method == "sync_routers" && ranked.MatchString(path) }
	rapid.Check(t, func(t *rapid.T) { rpctest.ExpectSame(t, routers(t, rpctest.Shuffle(t, c, keep)), want) })
}
