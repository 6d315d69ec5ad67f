package ovs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// The kinds of QoS and Queue rows, as the stock agent spells them in external_ids.
const (
	bandwidthLimit   = "bandwidth_limit"
	minimumBandwidth = "minimum_bandwidth"
)

const (
	// unlimited is the stock agent's max-rate where there is no limit, in bit/s. Without one, OVS takes the speed that
	// the device reports, which for a tap is 10 Mbit/s.
	unlimited = "34359738367"
	// dpdkPolicer is the type of QoS row that limits a vhost-user port.
	dpdkPolicer = "egress-policer"
)

// qosSpec is a QoS row that should exist, and the interfaces whose ports should have it.
type qosSpec struct {
	// existing is the row that is to become this one, if there is any.
	existing                 uuid
	qosType                  string
	externalIDs, otherConfig dict
	queues                   map[uint32]queueRow
	users                    []vswitch.Interface
}

// EnsureBandwidth makes the bandwidth limits and minimum bandwidths of the whole switch those of ports, given what db
// has now. Minimum bandwidths are queues on the uplinks. Rows that are right stay, whichever agent made them, and rows
// that are no agent's, such as Nova's linux-noop one, are never altered or deleted.
func (t *Txn) EnsureBandwidth(db *DB, ports []vswitch.ShapedPort, uplinks []vswitch.Interface) {
	db.mu.Lock()
	defer db.mu.Unlock()
	s := shaping{txn: t, replica: db.replica, kept: map[uuid]bool{}}
	guarantees := map[uint32]queueRow{}
	for _, p := range ports {
		t.recordMeters(p)
		s.police(p.Interface, p.QoS.Egress)
		if p.QoS.Ingress.Kbps != 0 {
			s.ensure(s.ingressLimit(p))
		}
		if p.QoS.MinKbps != 0 && p.OFPort != 0 {
			guarantees[uint32(p.OFPort)] = queueRow{
				ExternalIDs: dict{"port": string(p.PortID()), "type": minimumBandwidth, "queue-num": fmt.Sprint(p.OFPort)},
				OtherConfig: dict{"min-rate": bits(p.QoS.MinKbps), "max-rate": unlimited},
			}
		}
	}
	if len(guarantees) > 0 {
		s.ensure(s.minimumBandwidths(guarantees, uplinks))
	}
	s.sweep()
}

func bits(kbits uint32) string { return fmt.Sprint(uint64(kbits) * 1000) }

// shaping is one comparison of the QoS rows with what they should be.
type shaping struct {
	txn *Txn
	*replica
	// kept has the QoS and Queue rows that are wanted, and the ports that are to have one of them.
	kept map[uuid]bool
}

// police limits what a port sends, which is what the switch receives.
func (s shaping) police(iface vswitch.Interface, limit model.QoSLimit) {
	rate, burst := int64(limit.Kbps), int64(0)
	if rate != 0 {
		// TCP needs a burst of about this size to reach the rate.
		burst = cmp.Or(int64(limit.BurstKbits), rate*8/10)
	}
	id := s.interfaceByName[iface.Name]
	if have := s.interfaces[id]; have != nil && (have.PolicingRate != rate || have.PolicingBurst != burst) {
		s.txn.alters(iface, fmt.Sprintf("ingress_policing_rate=%d ingress_policing_burst=%d", rate, burst))
		s.txn.update("Interface", where("_uuid", id), row{"ingress_policing_rate": rate, "ingress_policing_burst": burst})
	}
}

func (s shaping) ingressLimit(p vswitch.ShapedPort) qosSpec {
	limit := p.QoS.Ingress
	spec := qosSpec{externalIDs: dict{"id": p.Name}, users: []vswitch.Interface{p.Interface}}
	if p.Type == "dpdkvhostuser" || p.Type == "dpdkvhostuserclient" {
		octets := func(kbits uint32) string { return fmt.Sprint(uint64(kbits) * 1000 / 8) }
		spec.qosType, spec.otherConfig = dpdkPolicer, dict{"cir": octets(limit.Kbps), "cbs": octets(limit.BurstKbits)}
	} else {
		spec.qosType, spec.otherConfig, spec.externalIDs["_type"] = vswitch.HTB, dict{"max-rate": unlimited}, bandwidthLimit
		// Queue 0 takes every packet that names no queue of the device.
		spec.queues = map[uint32]queueRow{0: {
			ExternalIDs: dict{"port": p.Name, "type": bandwidthLimit, "queue-num": "0"},
			OtherConfig: dict{"max-rate": bits(limit.Kbps), "burst": bits(limit.BurstKbits)},
		}}
	}
	if id := s.qosOf(p.Interface); s.qos[id] != nil && maps.Equal(s.qos[id].ExternalIDs, spec.externalIDs) {
		spec.existing = id
	}
	return spec
}

// minimumBandwidths describes the row that all uplinks share. One that exists keeps its id, which the stock agent picks
// at random, and its max-rate, which an operator may have set to the links' real speed.
func (s shaping) minimumBandwidths(queues map[uint32]queueRow, uplinks []vswitch.Interface) qosSpec {
	spec := qosSpec{
		qosType: vswitch.HTB, queues: queues, users: uplinks,
		externalIDs: dict{"id": "shunt", "_type": minimumBandwidth}, otherConfig: dict{"max-rate": unlimited},
	}
	var candidates []uuid
	for _, uplink := range uplinks {
		candidates = append(candidates, s.qosOf(uplink))
	}
	for _, id := range append(candidates, slices.Sorted(maps.Keys(s.qos))...) {
		if have := s.qos[id]; have != nil && have.ExternalIDs["_type"] == minimumBandwidth {
			spec.existing, spec.externalIDs, spec.otherConfig = id, have.ExternalIDs, have.OtherConfig
			break
		}
	}
	return spec
}

func (s shaping) qosOf(iface vswitch.Interface) uuid {
	if port := s.ports[uuid(iface.Port.Row)]; port != nil {
		return port.QoS.value()
	}
	return ""
}

func (s shaping) ensure(spec qosSpec) {
	have := cmp.Or(s.qos[spec.existing], &qosRow{})
	right := have.Type == spec.qosType && maps.Equal(have.OtherConfig, spec.otherConfig) && len(have.Queues) == len(spec.queues)
	queues := [][2]any{}
	for _, number := range slices.Sorted(maps.Keys(spec.queues)) {
		id, want := have.Queues[number], spec.queues[number]
		values := row{"external_ids": want.ExternalIDs, "other_config": want.OtherConfig}
		text := want.ExternalIDs["type"] + " of " + want.ExternalIDs["port"] + describeKeys("other_config", want.OtherConfig)
		queue := s.queues[id]
		if queue == nil || !maps.Equal(queue.ExternalIDs, want.ExternalIDs) {
			s.txn.notes(database, model.Add, "queue", text)
			queues, right = append(queues, [2]any{number, s.txn.insert("Queue", values)}), false
			continue
		}
		if !maps.Equal(queue.OtherConfig, want.OtherConfig) {
			s.txn.notes(database, model.Alter, "queue", text)
			s.txn.update("Queue", where("_uuid", id), values)
		}
		queues, s.kept[id] = append(queues, [2]any{number, id}), true
	}

	values := row{"type": spec.qosType, "external_ids": spec.externalIDs, "other_config": spec.otherConfig, "queues": [2]any{"map", queues}}
	link := row{"qos": spec.existing}
	if spec.existing == "" {
		link["qos"] = s.txn.insert("QoS", values)
	} else if s.kept[spec.existing] = true; !right {
		s.txn.notes(database, model.Alter, "qos", spec.qosType+describeKeys("external_ids", spec.externalIDs))
		s.txn.update("QoS", where("_uuid", spec.existing), values)
	}
	for _, iface := range spec.users {
		if s.kept[uuid(iface.Port.Row)] = true; spec.existing == "" || s.qosOf(iface) != spec.existing {
			s.txn.alters(iface, "qos="+spec.qosType+describeKeys("other_config", spec.otherConfig))
			s.txn.update("Port", where("_uuid", uuid(iface.Port.Row)), link)
		}
	}
}

// sweep removes the agents' rows that are not wanted. OVSDB does not collect them when their ports go.
func (s shaping) sweep() {
	for id, port := range s.ports {
		// A port gets no linux-noop row back: OVS would then leave the limit's qdisc on the device.
		if qos := s.qos[port.QoS.value()]; qos != nil && qos.madeByAgent() && !s.kept[id] {
			s.txn.alters(s.describeInterface(port.Interfaces.value()), "qos=[]")
			s.txn.update("Port", where("_uuid", id), row{"qos": set[uuid]{}})
		}
	}
	for id, qos := range s.qos {
		switch {
		case !qos.madeByAgent():
			for _, queue := range qos.Queues {
				s.kept[queue] = true
			}
		case !s.kept[id]:
			s.txn.notes(database, model.Remove, "qos", qos.Type+describeKeys("external_ids", qos.ExternalIDs))
			s.txn.delete("QoS", id)
		}
	}
	for id, queue := range s.queues {
		if kind := queue.ExternalIDs["type"]; isAgentKind(kind) && !s.kept[id] {
			s.txn.notes(database, model.Remove, "queue", kind+" of "+queue.ExternalIDs["port"])
			s.txn.delete("Queue", id)
		}
	}
}

func isAgentKind(kind string) bool { return kind == bandwidthLimit || kind == minimumBandwidth }

func (q *qosRow) madeByAgent() bool {
	return isAgentKind(q.ExternalIDs["_type"]) || q.Type == dpdkPolicer && len(q.ExternalIDs) == 1 && q.ExternalIDs["id"] != ""
}

func (t *Txn) delete(table string, id uuid) {
	t.operations = append(t.operations, operation{Op: "delete", Table: table, Where: where("_uuid", id)})
}
