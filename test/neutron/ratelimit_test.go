//go:build e2e

package neutron

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/policies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/agent/oslo"
	neutronl3 "shunt/agent/source/neutron/l3"
	"shunt/agent/source/neutron/rpc"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// setPolicy gives a floating IP a QoS policy, for which gophercloud has no option.
type setPolicy struct{ id string }

func (p setPolicy) ToFloatingIPUpdateMap() (map[string]any, error) {
	return map[string]any{"floatingip": map[string]string{"qos_policy_id": p.id}}, nil
}

func TestRateLimitsReachTheRouterSource(t *testing.T) {
	s := newSite(t)
	ctx := t.Context()
	n := s.addNode(true, shuntL2)
	source := labtest.Value(neutronl3.New(
		rpc.Settings{Broker: oslo.Config{TransportURL: controller.TransportURL, Dial: n.Dial}, ResponseTimeout: patience},
		model.RouterSettings{Host: n.Name, Extensions: model.RouterExtensions{FloatingIPQoS: true, GatewayQoS: true}},
		slog.New(slog.NewTextHandler(t.Output(), nil))))(t)
	notices := make(chan model.RouterNotice, 100)
	s.Background(func(ctx context.Context) {
		if err := source.Run(ctx, notices); err != nil {
			t.Error(err)
		}
	})
	s.Must(labtest.Equal(len(labtest.Value(source.RouterIDs(ctx))(t)), 0))

	policy := labtest.Value(policies.Create(ctx, s.api, policies.CreateOpts{Name: "limit"}).Extract())(t).ID
	rule := labtest.Value(rules.CreateBandwidthLimitRule(ctx, s.api, policy, rules.CreateBandwidthLimitRuleOpts{
		MaxKBps: 1000, MaxBurstKBps: 100, Direction: "ingress",
	}).ExtractBandwidthLimitRule())(t)
	network := s.addNetwork(false, "10.1.0.0/24")
	id := model.RouterID(s.addRouter(network).ID)
	labtest.Value(routers.Update(ctx, s.api, string(id), routers.UpdateOpts{
		GatewayInfo: &routers.GatewayInfo{NetworkID: s.external.id, QoSPolicyID: policy},
	}).Extract())(t)
	f := s.addFloatingIP(labtest.Value(ports.Create(ctx, s.api, ports.CreateOpts{NetworkID: network.id}).Extract())(t).ID)
	labtest.Value(floatingips.Update(ctx, s.api, f.id, setPolicy{policy}).Extract())(t)

	expectLimit := func(kbps uint32) {
		t.Helper()
		fetched := labtest.Value(source.Routers(ctx, []model.RouterID{id}))(t)
		s.Must(labtest.Equal(len(fetched), 1))
		s.Must(fetched[0].Invalid)
		want := model.RateLimits{Ingress: model.RateLimit{Kbps: kbps, BurstKbits: 100}}
		s.Must(labtest.Equal(fetched[0].Gateway.Limits, want))
		s.Must(labtest.Equal(fetched[0].FloatingIPs[0].Limits, want))
	}
	awaitNotice := func(match func(model.RouterNotice) bool) {
		t.Helper()
		for deadline := time.After(patience); ; {
			select {
			case notice := <-notices:
				if match(notice) {
					return
				}
			case <-deadline:
				t.Fatal("no notice")
			}
		}
	}
	expectLimit(1000)

	// The notice of this comes after all those of the router's creation.
	agent := labtest.Value(s.agentID(n, shuntL3))(t)
	for _, up := range []bool{false, true} {
		labtest.Value(agents.Update(ctx, s.api, agent, agents.UpdateOpts{AdminStateUp: &up}).Extract())(t)
		awaitNotice(func(n model.RouterNotice) bool { return n.FullSync })
	}
	labtest.Value(rules.UpdateBandwidthLimitRule(ctx, s.api, policy, rule.ID, rules.UpdateBandwidthLimitRuleOpts{MaxKBps: new(2000)}).ExtractBandwidthLimitRule())(t)
	awaitNotice(func(n model.RouterNotice) bool { return slices.Contains(n.Changed, id) })
	expectLimit(2000)
}
