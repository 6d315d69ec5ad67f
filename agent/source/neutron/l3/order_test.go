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
	// away has the routers that are scheduled to another node, and neighbours the MAC at each address.
	away       map[model.RouterID]bool
	neighbours map[string]model.MAC
	// stories may overtake each other, but each keeps its order. ARP entries have no revisions, so those about one
	// address are one story. Every other notice is its own.
	stories map[string][]rpctest.Message
	told    int
}

func newRouterServer(t *rapid.T, c rpctest.Conversation) *routerServer {
	s := &routerServer{
		Replay: rpctest.Replay{Conversation: c}, routers: map[model.RouterID]fields{}, away: map[model.RouterID]bool{},
		neighbours: map[string]model.MAC{}, stories: map[string][]rpctest.Message{},
	}
	var routers []fields
	if err := s.Replay.Answer(t.Context(), oslo.Request{Method: "sync_routers"}, &routers); err != nil {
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
		for ip, mac := range s.neighbours {
			list = append(list, fields{"mac_address": mac, "fixed_ips": []fields{{"ip_address": ip}}})
		}
	default:
		return s.Replay.Answer(ctx, request, result)
	}
	return json.Unmarshal(rpctest.ToJSON(list), result)
}

func (s *routerServer) tell(t *rapid.T, story, method string, args fields) {
	for range rapid.IntRange(1, 2).Draw(t, "copies") {
		s.told++
		key := story
		if key == "" {
			key = fmt.Sprint(s.told)
		}
		s.stories[key] = append(s.stories[key], rpctest.Message{Topic: agentTopic, Method: method, Body: rpctest.ToJSON(args)})
	}
}

// change does what one request to the API might.
func (s *routerServer) change(t *rapid.T) {
	id := rapid.SampledFrom(slices.Sorted(maps.Keys(s.routers))).Draw(t, "router")
	switch r, what := s.routers[id], rapid.IntRange(0, 9).Draw(t, "change"); {
	case what < 4:
		ip, method := fmt.Sprint("10.4.0.", rapid.IntRange(50, 52).Draw(t, "host")), "del_arp_entry"
		mac, taken := s.neighbours[ip]
		if delete(s.neighbours, ip); !taken {
			mac, method = model.MAC{2, 5: byte(s.told)}, "add_arp_entry"
			s.neighbours[ip] = mac
		}
		entry := fields{"ip_address": ip, "mac_address": mac, "subnet_id": distributedSubnet}
		s.tell(t, ip, method, fields{"payload": fields{"router_id": distributedID, "arp_table": entry}})
	case what == 4 && s.away[id]:
		s.away[id] = false
		s.tell(t, "", "router_added_to_agent", fields{"payload": []model.RouterID{id}})
	case what == 4:
		s.away[id] = true
		s.tell(t, "", "router_removed_from_agent", fields{"payload": fields{"router_id": id}})
	case what == 5 && id != distributedID:
		delete(s.routers, id)
		s.tell(t, "", "router_deleted", fields{"router_id": id})
	case what == 6:
		s.tell(t, "", "agent_updated", fields{})
	default:
		r["enable_snat"] = rapid.Bool().Draw(t, "SNAT")
		r["_floatingips"].([]any)[0].(fields)["floating_ip_address"] = fmt.Sprint("203.0.113.", rapid.IntRange(20, 23).Draw(t, "floating IP"))
		s.tell(t, "", "routers_updated", fields{"routers": []model.RouterID{id}})
	}
}

// The server goes on changing while its notices overtake each other and are repeated, also during the fetches, which
// take any batch of the routers that are due and may fail.
func TestAnyOrderOfRouterNoticesCompilesAsAFreshStart(t *testing.T) {
	c := rpctest.ReadConversation(t, "router")
	rapid.Check(t, func(t *rapid.T) {
		server, r := newRouterServer(t, c), newRouterRig(t, c)
		r.notices = make(chan model.RouterNotice, 100)
		changes, handlers := rapid.IntRange(1, 12).Draw(t, "changes"), r.endpoints()
		step := func() {
			if changes > 0 && (len(server.stories) == 0 || rapid.Bool().Draw(t, "the server changes")) {
				changes--
				server.change(t)
			} else if len(server.stories) > 0 {
				key := rapid.SampledFrom(slices.Sorted(maps.Keys(server.stories))).Draw(t, "story")
				if err := rpctest.Deliver(handlers, server.stories[key][0]); err != nil {
					t.Fatal(err)
				}
				if server.stories[key] = server.stories[key][1:]; len(server.stories[key]) == 0 {
					delete(server.stories, key)
				}
			}
		}
		busy := func() bool { return changes > 0 || len(server.stories) > 0 }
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
