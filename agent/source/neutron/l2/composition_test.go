package l2

import (
	"encoding/json"
	"net/netip"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

const (
	gold, silver      = 30, 31
	theTrunk, subnet4 = 40, 50
)

// vmWith is the plugged port, without groups, with some fields replaced.
func vmWith(revision int, changes fields) rpc.Object {
	var f fields
	if err := json.Unmarshal(portObject(vm, revision, "here", "ACTIVE").Fields, &f); err != nil {
		panic(err)
	}
	for key, value := range changes {
		f[key] = value
	}
	return rpctest.NewObject(vm, revision, f)
}

func levelOn(host string, vni int) fields {
	return fields{"host": host, "segment": rpctest.Wrap(fields{"network_type": "vxlan", "segmentation_id": vni})}
}

func policyObject(id, revision, kbps int) rpc.Object {
	return rpctest.NewObject(id, revision, fields{"rules": []fields{rpctest.QoSRule("QosBandwidthLimitRule", fields{"max_kbps": kbps})}})
}

func TestPortWaitsForItsFirstPolicyOnly(t *testing.T) {
	n := newNode(t)
	n.ask(cache.PortQuery)(vmWith(1, fields{"qos_policy_id": rpctest.UUID(gold)}))
	rpctest.Expect(t, "port before its policy", n.vm(), nil)
	n.ask(cache.PolicyQuery)(policyObject(gold, 1, 100))
	rpctest.Expect(t, "limit", n.vm().QoS.Egress.Kbps, 100)

	n.refetch(cache.PolicyQuery.For(rpctest.UUID(gold)), "")
	n.ask(cache.PolicyQuery)(policyObject(gold, 2, 200))
	rpctest.Expect(t, "changed limit", n.vm().QoS.Egress.Kbps, 200)

	n.push(rpc.Port, "updated", vmWith(2, fields{"qos_policy_id": rpctest.UUID(silver), "admin_state_up": false}))
	rpctest.Expect(t, "admin state while the next policy is pulled", n.vm().AdminUp, false)
	rpctest.Expect(t, "limit meanwhile", n.vm().QoS.Egress.Kbps, 200)
	n.ask(cache.PolicyQuery)(policyObject(silver, 1, 50))
	rpctest.Expect(t, "next limit", n.vm().QoS.Egress.Kbps, 50)
	rpctest.Expect(t, "the first policy is needed", n.needs(cache.PolicyQuery.For(rpctest.UUID(gold))), false)
}

func TestAMinimumBandwidthIsQueuedOnlyOnPhysicalNetworks(t *testing.T) {
	flat := fields{"host": "here", "segment": rpctest.Wrap(fields{"network_type": "flat", "physical_network": "public"})}
	for want, level := range map[uint32]fields{0: levelOn("here", 7), 500: flat} {
		n := newNode(t)
		n.ask(cache.PortQuery)(vmWith(1, fields{"qos_policy_id": rpctest.UUID(gold), "binding_levels": rpctest.WrapAll(level)}))
		minimum := rpctest.QoSRule("QosMinimumBandwidthRule", fields{"direction": "egress", "min_kbps": 500})
		n.ask(cache.PolicyQuery)(rpctest.NewObject(gold, 1, fields{"rules": []fields{minimum}}))
		rpctest.Expect(t, "minimum", n.vm().QoS.MinKbps, want)
	}
}

func TestPortKeepsItsSegmentWhileItIsBoundAnew(t *testing.T) {
	n := newNode(t)
	binding := func(vifType string) []fields {
		return rpctest.WrapAll(fields{"host": "here", "status": "ACTIVE", "vif_type": vifType})
	}
	unbound := fields{"bindings": binding("unbound"), "binding_levels": nil, "status": "DOWN"}
	n.ask(cache.PortQuery)(vmWith(1, unbound))
	rpctest.Expect(t, "port that has never been bound", n.vm(), nil)
	n.push(rpc.Port, "updated", vmWith(2, fields{"binding_levels": rpctest.WrapAll(levelOn("here", 7))}))
	answers := n.answers
	n.push(rpc.Port, "updated", vmWith(3, unbound))
	rpctest.Expect(t, "answers meanwhile", n.answers, answers)
	n.push(rpc.Port, "updated", vmWith(3, fields{"binding_levels": rpctest.WrapAll(levelOn("here", 7)), "status": "DOWN"}))
	rpctest.Expect(t, "answers once it is bound", n.answers, answers+1)
	n.push(rpc.Port, "updated", vmWith(4, fields{"bindings": binding("binding_failed"), "binding_levels": nil}))
	rpctest.Expect(t, "port whose binding has failed", n.vm(), nil)
}

func TestMigrationHereAndAway(t *testing.T) {
	n := newNode(t)
	state := func(revision int, active, inactive string, levels ...fields) rpc.Object {
		return vmWith(revision, fields{
			"bindings":       rpctest.WrapAll(fields{"host": inactive, "status": "INACTIVE"}, fields{"host": active, "status": "ACTIVE"}),
			"binding_levels": rpctest.WrapAll(levels...),
		})
	}
	n.ask(cache.PortQuery)(state(1, "there", "here", levelOn("there", 1), levelOn("here", 2)))
	rpctest.Expect(t, "incoming", n.vm().Incoming, true)
	rpctest.Expect(t, "segment", n.vm().Segment.ID, 2)
	n.push(rpc.Port, "updated", state(2, "here", "there", levelOn("here", 2)))
	rpctest.Expect(t, "incoming after the activation", n.vm().Incoming, false)
	n.push(rpc.Port, "updated", state(3, "there", "here", levelOn("there", 1)))
	rpctest.Expect(t, "port after the deactivation", n.vm(), nil)
}

func TestDistributedInterfaceFollowsThisNodesBinding(t *testing.T) {
	n := newNode(t)
	boundTo := func(hosts ...string) rpc.Object {
		var bindings, levels []fields
		for _, host := range hosts {
			bindings, levels = append(bindings, fields{"host": host, "status": "DOWN"}), append(levels, levelOn(host, 7))
		}
		return vmWith(1, fields{
			"device_owner": model.OwnerDistributedInterface, "bindings": rpctest.WrapAll(fields{"status": "ACTIVE", "vif_type": "unbound"}),
			"distributed_bindings": rpctest.WrapAll(bindings...), "binding_levels": rpctest.WrapAll(levels...),
			"fixed_ips": rpctest.WrapAll(fields{"ip_address": "10.0.0.1", "subnet_id": rpctest.UUID(subnet4)}),
		})
	}
	n.ask(cache.PortQuery)(boundTo("there"))
	rpctest.Expect(t, "port before it is bound here", n.vm(), nil)
	n.push(rpc.Port, "updated", boundTo("there", "here"))
	n.ask(cache.SubnetQuery)(rpctest.NewObject(subnet4, 0, fields{"cidr": "10.0.0.0/24", "gateway_ip": "10.0.0.1"}))
	rpctest.Expect(t, "subnets", n.vm().Subnets, []model.PortSubnet{{Prefix: netip.MustParsePrefix("10.0.0.0/24"), Gateway: true}})
}

func TestConvertedRouterInterfaceThatHasLostItsLevels(t *testing.T) {
	n := newNode(t)
	state := func(revision int, owner, vifType string) rpc.Object {
		return vmWith(revision, fields{
			"device_owner": owner, "bindings": rpctest.WrapAll(fields{"host": "here", "status": "ACTIVE", "vif_type": vifType}),
			"binding_levels": rpctest.WrapAll(levelOn("yonder", 8), levelOn("there", 7)),
		})
	}
	n.ask(cache.PortQuery)(state(1, "network:router_interface", "binding_failed"))
	rpctest.Expect(t, "interface whose binding has failed", n.vm(), nil)
	n.push(rpc.Port, "updated", state(2, "compute:nova", "ovs"))
	rpctest.Expect(t, "a VM's port", n.vm(), nil)
	n.push(rpc.Port, "updated", state(3, "network:router_interface", "ovs"))
	if n.vm() == nil {
		t.Fatal("a bound interface is not wired")
	}
	rpctest.Expect(t, "segment", n.vm().Segment.ID, 7)
}

func TestTrunkFollowsItsSubports(t *testing.T) {
	n := newNode(t)
	parent := model.PortID(rpctest.UUID(vm))
	trunk := func(revision int, subports ...int) rpc.Object {
		var list []fields
		for _, id := range subports {
			list = append(list, fields{"port_id": rpctest.UUID(id), "trunk_id": rpctest.UUID(theTrunk), "segmentation_type": "vlan", "segmentation_id": id})
		}
		return rpctest.NewObject(theTrunk, revision, fields{"port_id": parent, "sub_ports": rpctest.WrapAll(list...)})
	}
	n.ask(cache.PortQuery)(vmWith(1, fields{
		"bindings": rpctest.WrapAll(fields{"host": "here", "status": "ACTIVE", "vif_details": `{"bridge_name": "tbr-0"}`}),
	}))
	first := n.ask(cache.TrunkQuery)
	n.subportsChanged(model.TrunkID(rpctest.UUID(theTrunk)), "")
	first(trunk(1))
	n.ask(cache.TrunkQuery)(trunk(2, neighbour))
	rpctest.Expect(t, "subports before their MACs are known", n.vm().Trunk.Subports, nil)
	n.ask(cache.PortQuery)(portObject(neighbour, 1, "", "DOWN"))
	rpctest.Expect(t, "subports", n.vm().Trunk.Subports, []model.Subport{{Port: model.PortID(rpctest.UUID(neighbour)), MAC: model.MAC{2, 5: neighbour}, VLAN: neighbour}})
	rpctest.Expect(t, "trunks to report", n.trunkReports.Take(9), []model.PortID{parent})
	rpctest.Expect(t, "subports to bind", len(n.plugged[parent].unboundSubports), 1)

	n.push(rpc.Port, "updated", portObject(neighbour, 2, "here", "DOWN"))
	rpctest.Expect(t, "subports to bind afterwards", len(n.plugged[parent].unboundSubports), 0)
	n.subportsChanged(model.TrunkID(rpctest.UUID(theTrunk)), "")
	n.ask(cache.TrunkQuery)(trunk(3))
	rpctest.Expect(t, "subports after the removal", n.vm().Trunk.Subports, nil)
}

func TestPortThatHasLeftIsReportedDownOnce(t *testing.T) {
	id := model.PortID(rpctest.UUID(vm))
	r := portReports{states: map[model.PortID]model.PortState{}, backlog: rpc.NewBacklog[model.PortID]()}
	r.note(id, model.PortUp)
	r.backlog.Take(1)
	r.withdraw(id)
	rpctest.Expect(t, "reports", r.backlog.Take(1), []model.PortID{id})
	rpctest.Expect(t, "state", r.states[id], model.PortDown)
	r.note(id, model.PortUnplugged)
	rpctest.Expect(t, "reports after it is unplugged", r.backlog.Take(1), nil)
	rpctest.Expect(t, "what is remembered", len(r.states)+len(r.withdrawn), 0)
}
