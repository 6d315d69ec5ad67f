package flows

import (
	"os"
	"path/filepath"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

func TestQoSFlows(t *testing.T) {
	p := vmPort(11)
	if flows := firewalled.QoS(p, Meters{}); len(flows) > 0 {
		t.Errorf("a port without QoS has the flows\n%s", listing(flows))
	}
	p.QoS = model.QoS{MarkDSCP: true, DSCP: 46, MinKbps: 1000}
	path := filepath.Join("testdata", "qos.flows")
	want, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if diff := gocmp.Diff(string(want), listing(firewalled.QoS(p, Meters{Egress: 1, Ingress: 2}))); diff != "" {
		t.Errorf("flows differ from %s (-want +got):\n%s", path, diff)
	}
	checkWithOVS(t, path)
}
