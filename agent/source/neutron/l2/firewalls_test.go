package l2

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/fwaas"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

// firewalledNode plays the agent of one VM port and the plugin, around a source.
type firewalledNode struct {
	*Source
	t    *testing.T
	id   model.PortID
	port *model.Port
	// stored is the port's group at the plugin, and failure what the plugin answers instead.
	stored  fields
	failure error
	heard   []model.FirewallStatus
}

func newFirewalledNode(t *testing.T, stored fields, failure error) *firewalledNode {
	s, err := New(rpctest.Offline, model.SwitchSettings{Host: "here", Firewall: model.OVSFirewall, FirewallGroups: model.OVSGroupDriver}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	n := &firewalledNode{Source: s, t: t, id: model.PortID(rpctest.UUID(vm)), stored: stored, failure: failure}
	s.Exchange = func(_ context.Context, r oslo.Request, result any) error {
		switch r.Method {
		case "set_firewall_group_status":
			n.heard = append(n.heard, r.Args.(fields)["status"].(model.FirewallStatus))
			return nil
		case "get_firewall_groups_for_project":
			return json.Unmarshal(rpctest.ToJSON([]fields{n.stored}), result)
		default:
			return errors.Join(n.failure, json.Unmarshal(rpctest.ToJSON(n.stored), result))
		}
	}
	n.registered = true
	n.tell(model.PortPlugged, 0)
	n.view.pulled(cache.PortQuery, []string{string(n.id)}, []rpc.Object{portObject(vm, 1, "here", "DOWN")}, n.cache.Tick())
	n.settle()
	return n
}

func groupFields(action model.FirewallAction, status model.FirewallStatus, ports ...int) fields {
	ids := []string{}
	for _, port := range ports {
		ids = append(ids, rpctest.UUID(port))
	}
	return fields{
		"id": rpctest.UUID(50), "admin_state_up": true, "status": status, "ports": ids, "ingress_firewall_policy_id": rpctest.UUID(51),
		"ingress_rule_list": []fields{{"id": rpctest.UUID(52), "action": action, "enabled": true, "ip_version": 4}},
	}
}

func (n *firewalledNode) tell(state model.PortState, revision uint64) {
	n.Notify(model.SwitchEvent{Ports: map[model.PortID]model.PortState{n.id: state}, Revision: revision})
	n.settle()
}

// settle makes the calls that are due, one after another.
func (n *firewalledNode) settle() {
	for {
		n.takeEvents()
		if update, _ := n.nextUpdate(); update.Ports[n.id] != nil {
			n.port = update.Ports[n.id]
		}
		if n.startFirewallFetches(n.t.Context()); n.view.firewalls.fetching == 0 {
			n.startFirewallReport(n.t.Context())
		}
		if n.view.firewalls.fetching == 0 && !n.view.firewalls.reporting {
			return
		}
		(<-n.inbox)()
	}
}

// cast names one port, which has left the group unless that lists it.
func (n *firewalledNode) cast(group fields, port int, details fwaas.PortDetails) {
	group["port_details"] = fields{rpctest.UUID(port): details}
	if !slices.Contains(group["ports"].([]string), rpctest.UUID(port)) {
		group["del-port-ids"] = []string{rpctest.UUID(port)}
	}
	var g fwaas.Group
	if err := json.Unmarshal(rpctest.ToJSON(group), &g); err != nil {
		n.t.Fatal(err)
	}
	n.view.groupCast(&g)
	n.settle()
}

// want takes the empty action for a port without a group.
func (n *firewalledNode) want(action model.FirewallAction, heard ...model.FirewallStatus) {
	n.t.Helper()
	var got model.FirewallAction
	if n.port.Firewall != nil {
		got = n.port.Firewall.Ingress[0].Action
	}
	if got != action || !slices.Equal(n.heard, heard) {
		n.t.Fatalf("the port's rule says %q and the plugin has heard %v; want %q and %v", got, n.heard, action, heard)
	}
	n.heard = nil
}

var boundHere = fwaas.PortDetails{Owner: "compute:nova", Host: "here"}

func TestAPortWaitsForItsFirewallGroupAndKeepsItInAnOutage(t *testing.T) {
	n := newFirewalledNode(t, groupFields("allow", fwaas.PendingUpdate, vm), oslo.ErrNoServer)
	if n.port != nil {
		t.Fatalf("the agent has got %+v", n.port)
	}
	resync := func(failure error) {
		n.failure = failure
		n.view.resync()
		n.settle()
	}
	resync(nil)
	n.want("allow")
	n.tell(model.PortUp, n.revision)
	n.want("allow", model.FirewallActive)

	n.stored = nil
	resync(oslo.ErrNoServer)
	n.want("allow")
	resync(nil)
	n.want("")
}

func TestAGroupWithoutAPolicyIsFoundInTheList(t *testing.T) {
	newFirewalledNode(t, groupFields("deny", "ACTIVE", vm), &oslo.RemoteError{Class: "FirewallPolicyNotFound"}).want("deny")
}

func TestACastIsReportedOnceItIsInForce(t *testing.T) {
	n := newFirewalledNode(t, groupFields("allow", "ACTIVE", vm), nil)
	before := n.revision
	n.cast(groupFields("deny", fwaas.PendingUpdate, vm), vm, boundHere)
	n.tell(model.PortUp, before)
	n.want("deny")

	// The plugin has not committed the change yet.
	n.view.refetchFirewalls(false)
	n.settle()
	n.want("deny")

	n.stored = groupFields("deny", "ACTIVE", vm)
	n.tell(model.PortUp, n.revision)
	n.want("deny", model.FirewallActive)

	n.stored = nil
	n.cast(groupFields("deny", fwaas.PendingUpdate), vm, boundHere)
	n.want("")
	n.tell(model.PortUp, n.revision)
	n.want("", model.FirewallInactive)
}

func TestACastThatWasNeverCommittedIsUndone(t *testing.T) {
	n := newFirewalledNode(t, groupFields("deny", "ACTIVE", vm), nil)
	n.cast(groupFields("allow", fwaas.PendingUpdate, vm), vm, boundHere)
	n.want("allow")
	n.tell(model.PortUp, n.revision)
	n.want("deny", model.FirewallActive)
}

func TestNoStatusIsReportedWhileAnEarlierAgentsFlowsMayBeInForce(t *testing.T) {
	n := newFirewalledNode(t, groupFields("deny", fwaas.PendingUpdate, vm), nil)
	n.registered, n.syncedAt = false, time.Time{}
	n.tell(model.PortUp, n.revision)
	n.want("deny")
	n.registered = true
	n.tell(model.PortUp, n.revision)
	n.want("deny", model.FirewallActive)
}

func TestACastForAnotherNodeIsCheckedAndLeftPending(t *testing.T) {
	n := newFirewalledNode(t, groupFields("deny", "ACTIVE", vm), nil)
	there := fwaas.PortDetails{Owner: "compute:nova", Host: "there"}
	castAndCheck := func(group fields) {
		n.cast(group, stranger, there)
		n.view.firewalls.fetches.RetryNow()
		n.settle()
		n.tell(model.PortUp, n.revision)
	}
	castAndCheck(groupFields("allow", fwaas.PendingUpdate, vm, stranger))
	n.want("deny")
	n.stored = groupFields("deny", fwaas.PendingUpdate, vm, stranger)
	castAndCheck(n.stored)
	n.want("deny")
}

func TestANewPortTakesTheGroupOfACastThatIsNotReportedYet(t *testing.T) {
	n := newFirewalledNode(t, nil, nil)
	n.cast(groupFields("deny", fwaas.PendingUpdate, vm, neighbour), neighbour, boundHere)
	n.id, n.port = model.PortID(rpctest.UUID(neighbour)), nil
	n.tell(model.PortPlugged, 0)
	n.view.pulled(cache.PortQuery, []string{string(n.id)}, []rpc.Object{portObject(neighbour, 1, "here", "DOWN")}, n.cache.Tick())
	n.settle()
	n.want("deny")
}

func TestOnlyANodeThatACastConcernsReportsIt(t *testing.T) {
	for details, heard := range map[fwaas.PortDetails][]model.FirewallStatus{
		{Owner: "compute:nova", Host: "there"}: nil,
		{Owner: model.OwnerRouterInterface}:    nil,
		boundHere:                              {model.FirewallActive},
		{}:                                     {model.FirewallActive},
	} {
		n := newFirewalledNode(t, groupFields("allow", "ACTIVE", vm), nil)
		n.tell(model.PortUp, n.revision)
		n.cast(groupFields("allow", fwaas.PendingUpdate, vm, stranger), stranger, details)
		n.want("allow", heard...)
	}
}
