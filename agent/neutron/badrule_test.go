package neutron

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"shunt/agent/model"
)

func pushOf(resource resourceType, event string, objects ...fields) message {
	return message{
		Topic: "neutron-vo-" + string(resource) + "-" + zedVersions[resource], Method: "push",
		Body: toJSON(fields{"event_type": event, "resource_list": wrapAll(objects...)}),
	}
}

func TestRuleThatCannotBeUnderstoodAllowsNothing(t *testing.T) {
	const group = "53f73d63-d1e7-47be-8396-f6e202628e42"
	good := fields{
		"id": uuid(1), "security_group_id": group, "direction": "ingress", "ethertype": "IPv4",
		"protocol": "tcp", "port_range_min": 22, "port_range_max": 23, "remote_ip_prefix": "192.0.2.0/24",
	}
	c := readConversation(t, "switch")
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
			i := slices.IndexFunc(c, func(m message) bool { return m.Resource == groupResource })
			pulled[i].Body = rewrite(c[i].Body, func(path string, value any) any {
				if path == "//versioned_object.data/rules" {
					return append(value.([]any), toJSON(wrap(rule)))
				}
				return value
			})
			pushed := settledSwitch(t, c, firewall, true)
			refused := pushed.hear(pushOf(ruleResource, "updated", rule)) != nil
			pushed.settle()
			expect(t, "the push is refused", refused, fault != nil)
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
	broken.fields = json.RawMessage(`{"mac_address": 7}`)
	n.push(portResource, "updated", broken)
	expect(t, "the port stays wired", n.vm() != nil, true)

	n.ask(portQuery)(portObject(vm, 2, "here", "ACTIVE"))
	expect(t, "its groups, by a lower revision than the push had", n.vm().Groups, nil)

	n.push(portResource, "updated", broken)
	n.ask(portQuery)(broken)
	expect(t, "the port once the server has said the same", n.vm(), nil)
}
