package main

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/diagnose/trace"
	"shunt/agent/model"
)

var sqlPermits = []diagnose.Permit{
	{Port: "web", Direction: model.Egress, Group: "webs", Rule: "out"}, {Port: "db", Direction: model.Ingress, Group: "dbs", Rule: "sql"},
}

func TestFlowsShowLeasesConnectionsAndPaths(t *testing.T) {
	web, db := diagnose.FlowEnd{Port: "web"}, diagnose.FlowEnd{Port: "db"}
	lease := diagnose.Talker{
		From: web, To: db, Protocol: "tcp", Packets: 1200,
		Source: netip.MustParseAddrPort("10.0.0.1:40000"), Destination: netip.MustParseAddrPort("10.0.0.2:3306"),
	}
	connection := lease
	connection.Connection, connection.AllowedBy = &diagnose.Connection{State: "established"}, sqlPermits
	path := diagnose.Talker{From: web, To: diagnose.FlowEnd{VNI: 7}, Protocol: "any", SourceMAC: model.MAC{2, 5: 1}, DestinationMAC: model.MAC{2, 5: 2}}
	var got strings.Builder
	if err := printTalkers(&got, []diagnose.Talker{lease, connection, path}); err != nil {
		t.Fatal(err)
	}
	want := `FROM  TO     PROTO  SOURCE             DESTINATION        PACKETS  BYTES  PACKETS/S  BIT/S  STATE        ALLOWED BY
web   db     tcp    10.0.0.1:40000     10.0.0.2:3306      1.2k     0      0          0      lease        -
web   db     tcp    10.0.0.1:40000     10.0.0.2:3306      1.2k     0      0          0      established  out,sql
web   vni 7  any    02:00:00:00:00:01  02:00:00:00:00:02  0        0      0          0      path         -
`
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Error(diff)
	}

	const common = `{"from":{"port":"web"},"to":{"port":"db"},"protocol":"tcp","source":"10.0.0.1:40000","destination":"10.0.0.2:3306","routed":false,` +
		`"packets":1200,"bytes":0,"packets_per_second":0,"bits_per_second":0`
	text, err := json.Marshal([]diagnose.Talker{lease, connection})
	want = "[" + common + "}," + common + `,"connection":{"state":"established","reply":false,"handed_over":false,"age_seconds":0,"idle_seconds":0},` +
		`"allowed_by":[{"port":"web","direction":"egress","security_group":"webs","rule":"out"},` +
		`{"port":"db","direction":"ingress","security_group":"dbs","rule":"sql"}]}]`
	if diff := cmp.Diff(want, string(text)); diff != "" || err != nil {
		t.Error(diff, err)
	}
}

func TestTraceSaysHowAPacketTakesTheFastPath(t *testing.T) {
	for want, fast := range map[string]trace.FastPath{
		"yes, from the first packet: the connection opens in the fast path\n" +
			"Allowed by  rule out of security group webs (egress of port web)\n" +
			"Allowed by  rule sql of security group dbs (ingress of port db)": {Opening: trace.Opens, PathLeased: true, AllowedBy: sqlPermits},
		"yes, once OVS has forwarded a packet between these two MACs: the connection opens in the fast path": {Opening: trace.Opens},
		"yes, it answers a connection that is open in the fast path":                                         {Opening: trace.Answers, PathLeased: true, Leased: true},
		"yes, once the connection is established; it does not open in the fast path: why":                    {NotOpening: "why"},
		"yes, and the flow is in the cache now":                                                              {Leased: true},
	} {
		fast.Accelerated = true
		var got strings.Builder
		err := printTrace(&got, &trace.Result{Verdict: trace.Delivered, FastPath: &fast})
		if err != nil || !strings.HasSuffix(got.String(), "  "+want+"\n") {
			t.Errorf("got %v:\n%swant %s", err, &got, want)
		}
	}
}

func TestStatusSaysWhyNothingOpens(t *testing.T) {
	for want, opening := range map[string]admin.Opening{
		"off: why": {Reason: "why"},
		"off: why; 5 opened, 0 found the table full, 1 refused by the self-check": {Reason: "why", Opened: 5, Disagreements: 1},
	} {
		runDir, status := t.TempDir(), healthySwitch()
		status.FastPath.Opening, status.FastPath.Limits = opening, []string{"new connections of port web: no room"}
		serve(t, runDir, admin.L2, status)
		got, err := runShunt(t, "status", "--run-dir", runDir)
		if err != nil || !strings.Contains(got, "\nOpening    "+want+"\nLimit      new connections of port web: no room\n") {
			t.Errorf("got %v:\n%s", err, got)
		}
	}
}

// systemd runs the command after every stop, also on a node without acceleration.
func TestHandOverSucceedsWithNothingLoaded(t *testing.T) {
	empty := t.TempDir()
	for _, pinPath := range []string{empty, filepath.Join(empty, "absent")} {
		if got, err := runShunt(t, "fastpath", "hand-over", "--pin-path", pinPath); err != nil || got != "" {
			t.Errorf("%s: printed %q (%v)", pinPath, got, err)
		}
	}
	if left, err := os.ReadDir(empty); err != nil || len(left) > 0 {
		t.Errorf("left %v (%v)", left, err)
	}
}

func TestHandOverRefusesBadArguments(t *testing.T) {
	pinPath := t.TempDir()
	for args, want := range map[string]string{"now": "now", "--port web": "port", "--config-file " + pinPath + "/absent": "absent"} {
		_, err := runShunt(t, append([]string{"fastpath", "hand-over", "--pin-path", pinPath}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %q: got %v", args, err)
		}
	}
}

func TestHandOverIsInTheHelpAndTheManual(t *testing.T) {
	for _, args := range []string{"fastpath --help", "fastpath hand-over --help", "man"} {
		text, err := runShunt(t, strings.Fields(args)...)
		if err != nil || !strings.Contains(strings.ToLower(text), "give conntrack the connections that have opened in the fast path") {
			t.Errorf("shunt %s (%v):\n%s", args, err, text)
		}
	}
}
