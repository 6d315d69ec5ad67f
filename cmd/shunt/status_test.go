package main

import (
	"encoding/json"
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

func serveSwitchStatus(t *testing.T) (runDir string) {
	runDir = t.TempDir()
	socket, err := admin.Listen(runDir, admin.L2)
	if err != nil {
		t.Fatal(err)
	}
	status := admin.SwitchStatus{
		Status: admin.Status{
			Host:   "node1",
			Source: model.SourceStatus{Kind: "topology", Location: "t.yaml", Connected: true, Error: "t.yaml:1: a\nt.yaml:2: b"},
			Sync:   admin.Sync{InSync: true, Revision: 3},
		},
		Datapath: model.KernelDatapath,
		Ports: []admin.Port{
			{ID: "web", Device: "tap1", State: admin.PortUp, Network: "blue", LocalVLAN: 1, Acceleration: admin.Acceleration{Accelerated: true}},
			{ID: "db", Device: "tap2", State: admin.PortUnbound, Acceleration: admin.Acceleration{Reason: "not wired"}},
		},
		FastPath: admin.FastPath{Enabled: true, Hook: "tc", Hits: 97, Misses: 3, MissReasons: map[string]uint64{"a": 1, "b": 2, "c": 0}},
	}
	served := make(chan error)
	go func() { served <- admin.Serve(t.Context(), socket, func() admin.SwitchStatus { return status }) }()
	t.Cleanup(func() {
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	return runDir
}

func TestStatusTable(t *testing.T) {
	got, err := runShunt(t, "status", "--run-dir", serveSwitchStatus(t))
	want := `L2 agent      node1
Source        topology t.yaml
Source error  t.yaml:1: a
              t.yaml:2: b
Sync          in sync, revision 3
Datapath      system
Fast path     on, tc
Hits          97 (97.0%)
Misses        3
  b           2
  a           1

PORT  DEVICE  STATE    NETWORK  VLAN  PATH
web   tap1    up       blue     1     fast
db    tap2    unbound  -        -     slow: not wired
`
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Error(diff, err)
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
