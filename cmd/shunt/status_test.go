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
	"shunt/agent/model"
)

func runShunt(t *testing.T, args ...string) (string, error) {
	var out strings.Builder
	app := newApp()
	app.Writer = &out
	err := app.RunContext(t.Context(), append([]string{"shunt"}, args...))
	return out.String(), err
}

func healthySwitch() admin.SwitchStatus {
	return admin.SwitchStatus{
		Status: admin.Status{
			Host:   "node1",
			Source: model.SourceStatus{Kind: "topology", Location: "t.yaml", Connected: true},
			Sync:   admin.Sync{InSync: true, Revision: 3},
		},
		Datapath: model.KernelDatapath,
		Ports: []admin.Port{
			{
				ID: "web", Name: "a\x1b[H\nb", Device: "tap1", State: admin.PortUp, Network: "blue", NetworkName: "front", LocalVLAN: 1,
				Addresses:    []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")},
				Acceleration: admin.Acceleration{Accelerated: true, Hits: 3, Misses: 1},
			},
			{ID: "db", Device: "tap2", State: admin.PortUnbound, Acceleration: admin.Acceleration{Reason: "not wired"}},
		},
		FastPath: admin.FastPath{
			Enabled: true, Hook: "tc", Hits: 97, Misses: 3, MissReasons: map[string]uint64{"a": 1, "b": 2, "c": 0},
			Opening: admin.Opening{Enabled: true, Opened: 12, TableFull: 1},
		},
	}
}

func serve[S any](t *testing.T, runDir string, agent admin.Agent, status S) {
	socket, err := admin.Listen(runDir, agent)
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() { served <- admin.Serve(t.Context(), socket, func() S { return status }) }()
	t.Cleanup(func() {
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
}

func serveSwitchStatus(t *testing.T) (runDir string) {
	runDir = t.TempDir()
	serve(t, runDir, admin.L2, healthySwitch())
	return runDir
}

func TestStatusTable(t *testing.T) {
	runDir, status := t.TempDir(), healthySwitch()
	status.Source.Error = "t.yaml:1: a\nt.yaml:2: b"
	serve(t, runDir, admin.L2, status)
	serve(t, runDir, admin.L3, admin.RoutingStatus{Status: healthySwitch().Status, Routers: []admin.Router{{
		ID: "edge", Name: "main", State: admin.RouterUp, Interfaces: 2, Acceleration: admin.Acceleration{Accelerated: true, Reason: "TCP stays slow", Hits: 1},
	}, {ID: "pair", State: admin.RouterUp, Distributed: true, Central: true, HAState: model.HABackup}}})
	got, err := runShunt(t, "status", "--run-dir", runDir)
	want := `L2 agent      node1
Source        topology t.yaml
Source error  t.yaml:1: a
              t.yaml:2: b
Sync          in sync, revision 3
Datapath      system
Fast path     on, tc
Opening       on; 12 opened, 1 found the table full, 0 refused by the self-check
Hits          97 (97.0%)
Misses        3
  b           2 (2.0%)
  a           1 (1.0%)

PORT  NAME          ADDRESSES         DEVICE  STATE    NETWORK  VLAN  HIT RATE  PATH
web   "a\x1b[H\nb"  10.0.0.1,fd00::1  tap1    up       front    1     75.0%     fast
db    -             -                 tap2    unbound  -        -     -         slow: not wired

L3 agent  node1
Source    topology t.yaml
Sync      in sync, revision 3

ROUTER  NAME  STATE  KIND                INTERFACES  GATEWAY  FLOATING IPS  HIT RATE  PATH
edge    main  up     legacy              2           no       0             100.0%    fast, but TCP stays slow
pair    -     up     dvr_snat,ha:backup  0           no       0             -         slow
`
	if diff := cmp.Diff(want, got); diff != "" || err == nil {
		t.Error(diff, err)
	}
}

func TestStatusFailsWhenSomethingIsWrong(t *testing.T) {
	type agents struct {
		l2 admin.SwitchStatus
		l3 admin.RoutingStatus
	}
	for want, stage := range map[string]func(*agents){
		"": func(a *agents) {
			a.l2.Sync.InSync, a.l2.FastPath.Enabled, a.l2.Warnings = false, false, []string{"no effect"}
			a.l2.Ports[0].State, a.l3.Routers[0].State = admin.PortRevoking, admin.RouterWaiting
		},
		"l2-agent: not connected to t.yaml: why": func(a *agents) { a.l2.Source.Connected, a.l2.Source.Error = false, "why" },
		"l3-agent: bad file":                     func(a *agents) { a.l3.Source.Error = "bad file" },
		"l2-agent: no bridge":                    func(a *agents) { a.l2.Sync.Error = "no bridge" },
		`l2-agent: port web ("a\x1b[H\nb"): why`: func(a *agents) {
			a.l2.Ports[0].State, a.l2.Ports[0].Error, a.l2.Sync.Error = admin.PortFailed, "why", "port web: why"
		},
		"l3-agent: router edge: why": func(a *agents) { a.l3.Routers[0].State, a.l3.Routers[0].Error = admin.RouterFailed, "why" },
		"l3-agent: router edge: HA":  func(a *agents) { a.l3.Routers[0].State, a.l3.Routers[0].Error = admin.RouterRefused, "HA" },
	} {
		runDir := t.TempDir()
		a := agents{healthySwitch(), admin.RoutingStatus{Status: healthySwitch().Status, Routers: []admin.Router{{ID: "edge", State: admin.RouterUp}}}}
		stage(&a)
		serve(t, runDir, admin.L2, a.l2)
		serve(t, runDir, admin.L3, a.l3)
		out, err := runShunt(t, "status", "--json", "--run-dir", runDir)
		if (err == nil) != (want == "") || err != nil && err.Error() != want {
			t.Errorf("got %v, want %q", err, want)
		}
		var got nodeStatus
		if err := json.Unmarshal([]byte(out), &got); err != nil || strings.Join(got.Problems, "") != want || len(got.Ports) != 2 || got.L3 == nil {
			t.Errorf("%q: got %s, %v", want, out, err)
		}
	}
}

func TestStatusShowsOneAgentWhenTheOtherIsUnreadable(t *testing.T) {
	runDir := serveSwitchStatus(t)
	serve(t, runDir, admin.L3, "no status")
	out, err := runShunt(t, "status", "--run-dir", runDir)
	if err == nil || !strings.Contains(err.Error(), "l3-agent") || !strings.Contains(out, "tap1") {
		t.Errorf("got %v:\n%s", err, out)
	}
}

func TestStatusJSONHasTheFastPathAtTheTop(t *testing.T) {
	out, err := runShunt(t, "status", "--json", "--run-dir", serveSwitchStatus(t))
	if err != nil {
		t.Fatal(err)
	}
	var got struct {
		Fastpath struct {
			Enabled      bool
			Hits, Misses int
		}
	}
	if err := json.Unmarshal([]byte(out), &got); err != nil || !got.Fastpath.Enabled || got.Fastpath.Hits != 97 || got.Fastpath.Misses != 3 {
		t.Errorf("got %s, %v", out, err)
	}
}

func TestConfigFlagsCountInTheirOrder(t *testing.T) {
	writeRunDir := func(runDir string) string {
		path := filepath.Join(t.TempDir(), "a.conf")
		if err := os.WriteFile(path, []byte("[shunt]\nrun_dir = "+runDir), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	right, wrong := writeRunDir(serveSwitchStatus(t)), writeRunDir(t.TempDir())
	if _, err := runShunt(t, "status", "--config-dir", filepath.Dir(wrong), "--config-file="+right); err != nil {
		t.Error(err)
	}
	_, err := runShunt(t, "status", "--config-file", right, "--config-dir="+filepath.Dir(wrong))
	if err == nil || !strings.Contains(err.Error(), "no agent is running") {
		t.Errorf("got %v", err)
	}
}

func TestMistypedCommandLineIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		"stats":             `no command "stats"`,
		"status --jason":    "-jason; see shunt status --help",
		"status now --json": `unexpected argument "now"`,
	} {
		if _, err := runShunt(t, strings.Fields(line)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
