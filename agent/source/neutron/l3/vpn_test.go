package l3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/test/rpctest"
)

var vpnRouter, vpnService, vpnConnection = model.RouterID(rpctest.UUID(1)), rpctest.UUID(2), rpctest.UUID(3)

var vpnServices = fmt.Sprintf(`[{"id": %q, "router_id": %q, "admin_state_up": true, "status": "PENDING_CREATE", "ipsec_site_connections": [{
	"id": %q, "name": "office", "admin_state_up": true, "status": "PENDING_CREATE", "initiator": "response-only", "psk": "sesame",
	"external_ip": "203.0.113.2", "local_id": null, "local_cidrs": ["10.1.0.0/24"],
	"peer_address": "198.51.100.7", "peer_id": "@there", "peer_cidrs": ["10.2.0.1/024"],
	"dpd_action": "hold", "dpd_interval": 0, "dpd_timeout": 120,
	"ikepolicy": {"encryption_algorithm": "aes-128", "auth_algorithm": "sha256", "pfs": "group5", "lifetime_value": 3600,
		"ike_version": "v1", "phase1_negotiation_mode": "aggressive"},
	"ipsecpolicy": {"encryption_algorithm": "aes-256", "auth_algorithm": "sha512", "pfs": "group14", "lifetime_value": 600,
		"transform_protocol": "ah-esp", "encapsulation_mode": "transport"}}]}]`, vpnService, vpnRouter, vpnConnection)

// vpnPlugin answers with services, or fails, and keeps the reports that it has taken.
type vpnPlugin struct {
	*Source
	services string
	failure  error
	reports  []string
}

func newVPNPlugin(t *testing.T) *vpnPlugin {
	source, err := New(rpctest.Offline, model.RouterSettings{Host: "node1", Extensions: model.RouterExtensions{VPN: true}}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	p := &vpnPlugin{Source: source, services: vpnServices}
	source.notices = make(chan model.RouterNotice, 1)
	source.Exchange = func(_ context.Context, r oslo.Request, result any) error {
		switch {
		case p.failure != nil:
			return p.failure
		case r.Method == "update_status":
			p.reports = append(p.reports, string(rpctest.ToJSON(r.Args)))
			return nil
		}
		return json.Unmarshal([]byte(p.services), result)
	}
	return p
}

func (p *vpnPlugin) fetch(ctx context.Context) (*model.Router, error) {
	routers := []*model.Router{{ID: vpnRouter}}
	err := p.addVPNs(ctx, routers)
	return routers[0], err
}

func TestVPNServicesAreDecoded(t *testing.T) {
	p := newVPNPlugin(t)
	r, err := p.fetch(t.Context())
	if err != nil || len(r.VPNConnections) != 1 {
		t.Fatalf("got %+v, %v", r, err)
	}
	c := r.VPNConnections[0]
	rpctest.Expect(t, "the connection", fmt.Sprintln(c.Name, c.AdminUp, c.Passive, c.Local, c.Peer, string(c.Key), c.IKE, c.IPsec, c.DPD, c.Check()),
		"office true true {203.0.113.2  [10.1.0.0/24]} {198.51.100.7 @there [10.2.0.0/24]} sesame "+
			"{{aes-128 sha256 group5 1h0m0s} 1 true} {{aes-256 sha512 group14 10m0s} false true} {hold 0s 2m0s} <nil>\n")

	body := rpctest.ToJSON(rpctest.Fields{"router": rpctest.Fields{"id": vpnRouter}})
	if err := rpctest.Deliver(p.endpoints(), rpctest.Message{Topic: "ipsec_agent.node1", Method: "vpnservice_updated", Body: body}); err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "the notice", (<-p.notices).Changed, []model.RouterID{vpnRouter})
}

func TestABadAnswerOpensNoVPN(t *testing.T) {
	p := newVPNPlugin(t)
	for _, edit := range [][2]string{
		{vpnServices, "null"}, {`"router_id"`, `"other"`}, {`"ipsec_site_connections"`, `"other"`}, {`"10.2.0.1/024"`, `"x", "10.2.0.0/24"`}, {`"peer_cidrs"`, `"other"`},
		{`"sesame"`, `["sesame"]`}, {`"198.51.100.7"`, `"x\ny"`}, {`"203.0.113.2"`, "null"}, {`"v1"`, `"v3"`},
	} {
		p.services = strings.Replace(vpnServices, edit[0], edit[1], 1)
		r, err := p.fetch(t.Context())
		if err = errors.Join(err, r.Invalid); err == nil && len(r.VPNPaths()) == 1 {
			err = r.VPNConnections[0].Check()
		}
		if err == nil || strings.Contains(err.Error(), "sesame") {
			t.Errorf("with %s in place of %.20s: %+v, %v", edit[1], edit[0], r, err)
		}
	}
	p.failure = oslo.ErrNoServer
	if err := p.addVPNs(t.Context(), []*model.Router{{ID: vpnRouter, Distributed: true}}); err != nil {
		t.Errorf("a router without its SNAT namespace depends on the plugin: %v", err)
	}
	if _, err := p.fetch(t.Context()); !errors.Is(err, oslo.ErrNoServer) {
		t.Errorf("without the plugin: %v", err)
	}
}

func TestAnErrorOfThePluginHoldsUpNoRouter(t *testing.T) {
	p, raised := newVPNPlugin(t), &oslo.RemoteError{Class: "ValueError"}
	for _, step := range []struct {
		failure error
		want    string
	}{{raised, "true 0 false"}, {nil, "false 1 true"}, {raised, "true 1 false"}} {
		p.failure = step.failure
		r, err := p.fetch(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		fullSync := len(p.notices) > 0 && (<-p.notices).FullSync
		rpctest.Expect(t, "outdated, connections and a full sync", fmt.Sprint(r.VPNOutdated, len(r.VPNConnections), fullSync), step.want)
	}
}

func TestOnlyNewsOfVPNsIsReported(t *testing.T) {
	p := newVPNPlugin(t)
	state := func(status model.VPNStatus) []model.VPNState {
		return []model.VPNState{{ID: model.VPNConnectionID(vpnConnection), Service: model.VPNServiceID(vpnService), Status: status, Loaded: true}}
	}
	report := func(what string, states []model.VPNState, want int) {
		t.Helper()
		before := len(p.reports)
		if err := p.ReportVPN(t.Context(), vpnRouter, states); !errors.Is(err, p.failure) {
			t.Fatal(err)
		}
		rpctest.Expect(t, "calls for "+what, len(p.reports)-before, want)
	}
	report("the first look", state(model.VPNDown), 1)
	rpctest.Expect(t, "the report", p.reports[0], fmt.Sprintf(`{"status":[{"status":"ACTIVE","updated_pending_status":true,"id":%q,`+
		`"ipsec_site_connections":{%q:{"status":"DOWN","updated_pending_status":true}}}]}`, vpnService, vpnConnection))
	report("no change", state(model.VPNDown), 0)
	p.failure = oslo.ErrNoServer
	report("an outage", state(model.VPNActive), 0)
	p.failure = nil
	report("what a lost answer may have overwritten", state(model.VPNDown), 1)
	if _, err := p.fetch(t.Context()); err != nil {
		t.Fatal(err)
	}
	report("another status on record", state(model.VPNDown), 1)
	report("a backup", nil, 0)
	report("a backup that is primary again", state(model.VPNDown), 1)
}
