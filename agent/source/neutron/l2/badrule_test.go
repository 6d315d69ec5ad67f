package l2

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

func TestRuleThatCannotBeUnderstoodAllowsNothing(t *testing.T) {
	const group = "53f73d63-d1e7-47be-8396-f6e202628e42"
	good := fields{
		"id": rpctest.UUID(1), "security_group_id": group, "direction": "ingress", "ethertype": "IPv4",
		"protocol": "tcp", "port_range_min": 22, "port_range_max": 23, "remote_ip_prefix": "192.0.2.0/24",
	}
	c := rpctest.ReadConversation(t, "switch")
	for _, firewall := range []model.Firewall{model.OVSFirewall, model.HybridFirewall} {
		without := settledSwitch(t, c, firewall, true).compile()
		for _, fault := range []fields{
			nil,
			{"direction": "sideways"}, {"direction": nil}, {"ethertype": "ARP"}, {"ethertype": "IPv6"},
			{"protocol": "carrier-pigeon"}, {"protocol": 6}, {"protocol": "gre"}, {"protocol": nil},
			{"port_range_min": nil}, {"port_range_min": "22"}, {"port_range_min": 24}, {"port_range_max": 65536},
			{"protocol": "icmp", "port_range_min": 256}, {"protocol": "icmp", "port_range_min": nil},
			{"remote_ip_prefix": "192.0.2.0/33"}, {"remote_ip_prefix": "any"}, {"remote_ip_prefix": []string{}},
			{"remote_group_id": group}, {"remote_ip_prefix": nil, "remote_group_id": "default"},
		} {
			rule := maps.Clone(good)
			maps.Copy(rule, fault)
			pulled := slices.Clone(c)
			i := slices.IndexFunc(c, func(m rpctest.Message) bool { return m.Resource == rpc.SecurityGroup })
			pulled[i].Body = rpctest.Rewrite(c[i].Body, func(path string, value any) any {
				if path == "//versioned_object.data/rules" {
					return append(value.([]any), rpctest.ToJSON(rpctest.Wrap(rule)))
				}
				return value
			})
			pushed := settledSwitch(t, c, firewall, true)
			refused := pushed.hear(rpctest.PushOf(rpc.SecurityGroupRule, "updated", rule)) != nil
			pushed.settle()
			rpctest.Expect(t, "the push is refused", refused, fault != nil)
			for how, r := range map[string]*switchRig{"pushed": pushed, "pulled": settledSwitch(t, pulled, firewall, true)} {
				if same := slices.Equal(r.compile().Commands, without.Commands); same != (fault != nil) {
					t.Errorf("%s, %s with %v: the rule has an effect: %v", firewall, how, fault, !same)
				}
			}
		}
	}
}

func TestUnreadablePushIsCheckedWithTheServer(t *testing.T) {
	n := wiredNode(t)
	broken := portObject(vm, 1000, "here", "ACTIVE", web)
	broken.Fields = json.RawMessage(`{"mac_address": 7}`)
	n.push(rpc.Port, "updated", broken)
	rpctest.Expect(t, "the port stays wired", n.vm() != nil, true)

	n.ask(cache.PortQuery)(portObject(vm, 2, "here", "ACTIVE"))
	rpctest.Expect(t, "its groups, by a lower revision than the push had", n.vm().Groups, nil)

	n.push(rpc.Port, "updated", broken)
	n.ask(cache.PortQuery)(broken)
	rpctest.Expect(t, "the port once the server has said the same", n.vm(), nil)
}
