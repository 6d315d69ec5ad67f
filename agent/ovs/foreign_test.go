package ovs

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/flows"
)

// scriptedSwitchd answers the commands that are given, with their arguments, and refuses any other.
func scriptedSwitchd(t *testing.T, answers map[string]string) *Switchd {
	// The folder of a test with a long name would not fit into a socket's address.
	runDir, err := os.MkdirTemp("", "ovs")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(runDir) })
	listener, err := net.Listen("unix", filepath.Join(runDir, "ovs-vswitchd.1.ctl"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			var request struct {
				Method string
				Params []string
				ID     json.RawMessage
			}
			_ = json.NewDecoder(conn).Decode(&request) // The caller gets a refusal.
			reply := map[string]any{"id": request.ID, "error": "no such command"}
			if answer, known := answers[strings.Join(append([]string{request.Method}, request.Params...), " ")]; known {
				reply["result"], reply["error"] = answer, nil
			}
			_ = json.NewEncoder(conn).Encode(reply) // The caller misses the answer.
			_, _ = io.Copy(io.Discard, conn)        // Waits for the caller to hang up.
			conn.Close()
		}
	}()
	return NewSwitchd(model.OVSSettings{RunDir: runDir})
}

func TestFlowsVersionFollowsOnlyTheFlows(t *testing.T) {
	version := func(memory, changes string) string {
		got, err := scriptedSwitchd(t, map[string]string{"memory/show": memory, "coverage/read-counter rev_flow_table": changes}).FlowsVersion(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		return got
	}
	const memory = "handlers:2 idl-cells-Open_vSwitch:910 ports:9 revalidators:1 rules:240 udpif keys:12\n"
	before := version(memory, "7\n")
	if version(strings.NewReplacer("keys:12", "keys:90", "910", "911").Replace(memory), "7\n") != before {
		t.Error("traffic changes the version")
	}
	if version(strings.Replace(memory, "240", "241", 1), "7\n") == before {
		t.Error("an added flow leaves the version as it is")
	}
	if version(memory, "8\n") == before {
		t.Error("a replaced flow leaves the version as it is")
	}
	for _, only := range []string{"memory/show", "coverage/read-counter rev_flow_table"} {
		if _, err := scriptedSwitchd(t, map[string]string{only: "1"}).FlowsVersion(t.Context()); err == nil {
			t.Errorf("no error from a daemon that knows only %s", only)
		}
	}
	if _, err := NewSwitchd(model.OVSSettings{RunDir: t.TempDir()}).FlowsVersion(t.Context()); !errors.Is(err, ErrGone) {
		t.Errorf("without a daemon: %v", err)
	}
}

func TestRulesAllowWhatReachesTheNextTable(t *testing.T) {
	probe := flows.RuleProbe{Flow: "reg5=3,tcp", Actions: "resubmit(,82)", Allowed: 92}
	const start = "Flow: tcp,reg5=0x3\n\nbridge(\"br-int\")\n----------------\n    resubmit(,82)\n"
	for trace, want := range map[string]bool{
		"82. tcp,reg5=0x3,reg10=0x4, priority 75\n    resubmit(,92)\n92. priority 1\n    output:NXM_NX_REG5[0..15]\n": true,
		"82. priority 0\n    resubmit(,93)\n93. priority 0\n    drop\n":                                               false,
		"82. ip,nw_src=192.0.2.92, priority 92\n    resubmit(,192)\n192. priority 0\n    drop\n":                      false,
	} {
		switchd := scriptedSwitchd(t, map[string]string{"ofproto/trace-packet-out br-int reg5=3,tcp resubmit(,82)": start + trace})
		if got, err := switchd.RulesAllow(t.Context(), "br-int", probe); got != want || err != nil {
			t.Errorf("got %t (%v) for\n%s", got, err, trace)
		}
		if _, err := switchd.RulesAllow(t.Context(), "br-other", probe); err == nil || !strings.Contains(err.Error(), probe.Flow) {
			t.Errorf("a refused trace gives %v", err)
		}
	}
}
