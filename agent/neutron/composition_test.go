package neutron

import (
	"encoding/json"
	"testing"

	"shunt/agent/model"
)

const (
	gold, silver      = 30, 31
	theTrunk, subnet4 = 40, 50
)

// vmWith is the plugged port, without groups, with some fields replaced.
func vmWith(revision int, changes fields) object {
	var f fields
	if err := json.Unmarshal(portObject(vm, revision, "here", "ACTIVE").fields, &f); err != nil {
		panic(err)
	}
	for key, value := range changes {
		f[key] = value
	}
	return newObject(vm, revision, f)
}

func wrapAll(objects ...fields) []fields {
	list := []fields{}
	for _, f := range objects {
		list = append(list, wrap(f))
	}
	return list
}

func levelOn(host string, vni int) fields {
	return fields{"host": host, "segment": wrap(fields{"network_type": "vxlan", "segmentation_id": vni})}
}

func policyObject(id, revision, kbps int) object {
	return newObject(id, revision, fields{"rules": []fields{qosRule("QosBandwidthLimitRule", fields{"max_kbps": kbps})}})
}

func qosRule(name string, f fields) fields {
	return fields{"versioned_object.name": name, "versioned_object.data": f}
}

func TestPolicyRules(t *testing.T) {
	qos, err := decodePolicy(newObject(gold, 0, fields{"rules": []fields{
		qosRule("QosBandwidthLimitRule", fields{"direction": "ingress", "max_kbps": 1, "max_burst_kbps": 2}),
		qosRule("QosPacketRateLimitRule", fields{"direction": "egress", "max_kpps": 3, "max_burst_kpps": 4}),
		qosRule("QosMinimumBandwidthRule", fields{"direction": "egress", "min_kbps": 5}),
		qosRule("QosMinimumBandwidthRule", fields{"direction": "ingress", "min_kbps": 6}),
		qosRule("QosMinimumPacketRateRule", fields{"direction": "any", "min_kpps": 7}),
		qosRule("QosDscpMarkingRule", fields{"dscp_mark": 0}),
		qosRule("QosFutureRule", fields{}),
	}}))
	expect(t, "the unknown rule is named", err != nil, true)
	expect(t, "QoS", qos, &model.QoS{
		Ingress: model.QoSLimit{Kbps: 1, BurstKbits: 2}, Egress: model.QoSLimit{Kpps: 3, BurstKpackets: 4}, MinKbps: 5, MarkDSCP: true,
	})
}

func TestWhichPolicyApplies(t *testing.T) {
	for port, want := range map[[2]string]string{
		{"compute:nova", ""}: "network's", {"compute:nova", "own"}: "own",
		{"network:dhcp", ""}: "", {"network:dhcp", "own"}: "own",
		{model.OwnerRouterGateway, ""}: "network's", {model.OwnerFloatingGateway, ""}: "network's",
	} {
		w := wirePort{Owner: port[0], Policy: port[1], NetworkPolicy: "network's"}
		expect(t, port[0], w.policy(), want)
	}
}

func TestPortWaitsForItsFirstPolicyOnly(t *testing.T) {
	n := newNode(t)
	n.ask(portQuery)(vmWith(1, fields{"qos_policy_id": uuid(gold)}))
	expect(t, "port before its policy", n.vm(), nil)
	n.ask(policyQuery)(policyObject(gold, 1, 100))
	expect(t, "limit", n.vm().QoS.Egress.Kbps, 100)

	n.refetch(query{policyQuery, uuid(gold)}, "")
	n.ask(policyQuery)(policyObject(gold, 2, 200))
	expect(t, "changed limit", n.vm().QoS.Egress.Kbps, 200)

	n.push(portResource, "updated", vmWith(2, fields{"qos_policy_id": uuid(silver), "admin_state_up": false}))
	expect(t, "admin state while the next policy is pulled", n.vm().AdminUp, false)
	expect(t, "limit meanwhile", n.vm().QoS.Egress.Kbps, 200)
	n.ask(policyQuery)(policyObject(silver, 1, 50))
	expect(t, "next limit", n.vm().QoS.Egress.Kbps, 50)
	expect(t, "the first policy is needed", n.needs(query{policyQuery, uuid(gold)}), false)
}

func TestPortKeepsItsSegmentWhileItIsBoundAnew(t *testing.T) {
	n := newNode(t)
	binding := func(vifType string) []fields {
		return wrapAll(fields{"host": "here", "status": "ACTIVE", "vif_type": vifType})
	}
	unbound := fields{"bindings": binding("unbound"), "binding_levels": nil, "status": "DOWN"}
	n.ask(portQuery)(vmWith(1, unbound))
	expect(t, "port that has never been bound", n.vm(), nil)
	n.push(portResource, "updated", vmWith(2, fields{"binding_levels": wrapAll(levelOn("here", 7))}))
	answers := n.answers
	n.push(portResource, "updated", vmWith(3, unbound))
	expect(t, "answers meanwhile", n.answers, answers)
	n.push(portResource, "updated", vmWith(3, fields{"binding_levels": wrapAll(levelOn("here", 7)), "status": "DOWN"}))
	expect(t, "answers once it is bound", n.answers, answers+1)
	n.push(portResource, "updated", vmWith(4, fields{"bindings": binding("binding_failed"), "binding_levels": nil}))
	expect(t, "port whose binding has failed", n.vm(), nil)
}

func TestMigrationHereAndAway(t *testing.T) {
	n := newNode(t)
	state := func(revision int, active, inactive string, levels ...fields) object {
		return vmWith(revision, fields{
			"bindings":       wrapAll(fields{"host": inactive, "status": "INACTIVE"}, fields{"host": active, "status": "ACTIVE"}),
			"binding_levels": wrapAll(levels...),
		})
	}
	n.ask(portQuery)(state(1, "there", "here", levelOn("there", 1), levelOn("here", 2)))
	expect(t, "incoming", n.vm().Incoming, true)
	expect(t, "segment", n.vm().Segment.ID, 2)
	n.push(portResource, "updated", state(2, "here", "there", levelOn("here", 2)))
	expect(t, "incoming after the activation", n.vm().Incoming, false)
	n.push(portResource, "updated", state(3, "there", "here", levelOn("there", 1)))
	expect(t, "port after the deactivation", n.vm(), nil)
}

func TestDistributedInterfaceFollowsThisNodesBinding(t *testing.T) {
	n := newNode(t)
	boundTo := func(hosts ...string) object {
		var bindings, levels []fields
		for _, host := range hosts {
			bindings, levels = append(bindings, fields{"host": host, "status": "DOWN"}), append(levels, levelOn(host, 7))
		}
		return vmWith(1, fields{
			"device_owner": model.OwnerDistributedInterface, "bindings": wrapAll(fields{"status": "ACTIVE", "vif_type": "unbound"}),
			"distributed_bindings": wrapAll(bindings...), "binding_levels": wrapAll(levels...),
			"fixed_ips": wrapAll(fields{"ip_address": "10.0.0.1", "subnet_id": uuid(subnet4)}),
		})
	}
	n.ask(portQuery)(boundTo("there"))
	expect(t, "port before it is bound here", n.vm(), nil)
	n.push(portResource, "updated", boundTo("there", "here"))
	n.ask(subnetQuery)(newObject(subnet4, 0, fields{"cidr": "10.0.0.0/24", "gateway_ip": "10.0.0.1"}))
	expect(t, "subnets", n.vm().Subnets, []model.PortSubnet{{Prefix: prefix("10.0.0.0/24"), Gateway: true}})
}

func TestConvertedRouterInterfaceThatHasLostItsLevels(t *testing.T) {
	n := newNode(t)
	state := func(revision int, owner, vifType string) object {
		return vmWith(revision, fields{
			"device_owner": owner, "bindings": wrapAll(fields{"host": "here", "status": "ACTIVE", "vif_type": vifType}),
			"binding_levels": wrapAll(levelOn("yonder", 8), levelOn("there", 7)),
		})
	}
	n.ask(portQuery)(state(1, "network:router_interface", "binding_failed"))
	expect(t, "interface whose binding has failed", n.vm(), nil)
	n.push(portResource, "updated", state(2, "compute:nova", "ovs"))
	expect(t, "a VM's port", n.vm(), nil)
	n.push(portResource, "updated", state(3, "network:router_interface", "ovs"))
	if n.vm() == nil {
		t.Fatal("a bound interface is not wired")
	}
	expect(t, "segment", n.vm().Segment.ID, 7)
}

func TestTrunkFollowsItsSubports(t *testing.T) {
	n := newNode(t)
	parent := model.PortID(uuid(vm))
	trunk := func(revision int, subports ...int) object {
		var list []fields
		for _, id := range subports {
			list = append(list, fields{"port_id": uuid(id), "trunk_id": uuid(theTrunk), "segmentation_type": "vlan", "segmentation_id": id})
		}
		return newObject(theTrunk, revision, fields{"port_id": parent, "sub_ports": wrapAll(list...)})
	}
	n.ask(portQuery)(vmWith(1, fields{
		"bindings": wrapAll(fields{"host": "here", "status": "ACTIVE", "vif_details": `{"bridge_name": "tbr-0"}`}),
	}))
	first := n.ask(trunkQuery)
	n.subportsChanged(model.TrunkID(uuid(theTrunk)), "")
	first(trunk(1))
	n.ask(trunkQuery)(trunk(2, neighbour))
	expect(t, "subports before their MACs are known", n.vm().Trunk.Subports, nil)
	n.ask(portQuery)(portObject(neighbour, 1, "", "DOWN"))
	expect(t, "subports", n.vm().Trunk.Subports, []model.Subport{{Port: model.PortID(uuid(neighbour)), MAC: model.MAC{2, 5: neighbour}, VLAN: neighbour}})
	expect(t, "trunks to report", n.trunkReports.take(9), []model.PortID{parent})
	expect(t, "subports to bind", len(n.plugged[parent].unboundSubports), 1)

	n.push(portResource, "updated", portObject(neighbour, 2, "here", "DOWN"))
	expect(t, "subports to bind afterwards", len(n.plugged[parent].unboundSubports), 0)
	n.subportsChanged(model.TrunkID(uuid(theTrunk)), "")
	n.ask(trunkQuery)(trunk(3))
	expect(t, "subports after the removal", n.vm().Trunk.Subports, nil)
}

func TestPortThatHasLeftIsReportedDownOnce(t *testing.T) {
	id := model.PortID(uuid(vm))
	r := portReports{states: map[model.PortID]model.PortState{}, backlog: newBacklog[model.PortID]()}
	r.note(id, model.PortUp)
	r.backlog.take(1)
	r.withdraw(id)
	expect(t, "reports", r.backlog.take(1), []model.PortID{id})
	expect(t, "state", r.states[id], model.PortDown)
	r.note(id, model.PortUnplugged)
	expect(t, "reports after it is unplugged", r.backlog.take(1), nil)
	expect(t, "what is remembered", len(r.states)+len(r.withdrawn), 0)
}
