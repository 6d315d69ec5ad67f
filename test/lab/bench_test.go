//go:build e2e

package lab_test

import (
	"encoding/json"
	"math"
	"strings"
	"testing"
	"time"

	"shunt/lab/labtest"
)

func TestBenchReportsEachChosenWorkload(t *testing.T) {
	ctx := deadline(t, 15*time.Minute)
	m := newMachine(ctx, t)
	names := []string{"vxlan-rr", "local-udp", "fip-vxlan-udp"}
	output, err := m.Run(ctx, labtest.Binary(t), "bench", "--json", "--only", strings.Join(names, ","))
	labtest.Must(t, err)

	var report struct {
		Kernel   string `json:"kernel"`
		Datapath string `json:"datapath"`
		Unit     string `json:"unit"`
		Results  []struct {
			Name          string   `json:"name"`
			Wire          float64  `json:"wire"`
			OVS           float64  `json:"ovs"`
			Shunt         float64  `json:"shunt"`
			OverheadRatio *float64 `json:"overhead_ratio"`
			EndToEnd      float64  `json:"end_to_end"`
			HitRate       float64  `json:"hit_rate"`
		} `json:"results"`
	}
	decoder := json.NewDecoder(strings.NewReader(output))
	decoder.DisallowUnknownFields()
	labtest.Must(t, decoder.Decode(&report))
	if report.Kernel == "" || report.Datapath == "" || report.Unit != "ns" || len(report.Results) != len(names) {
		t.Fatalf("incomplete report:\n%s", output)
	}
	for i, r := range report.Results {
		if r.Name != names[i] || min(r.Wire, r.OVS, r.Shunt) <= 0 || r.HitRate < 0.9 || r.HitRate > 1 {
			t.Errorf("want %s with three costs and nearly all hits, got %+v", names[i], r)
		}
		if defined := r.OVS > r.Wire && r.Shunt > r.Wire; defined != (r.OverheadRatio != nil) ||
			defined && math.Abs(*r.OverheadRatio-(r.OVS-r.Wire)/(r.Shunt-r.Wire)) > 0.001 {
			t.Errorf("the overhead ratio of %s does not follow from its costs:\n%s", r.Name, output)
		}
		if math.Abs(r.EndToEnd-r.OVS/r.Shunt) > 0.001 {
			t.Errorf("the end-to-end figure of %s does not follow from its costs:\n%s", r.Name, output)
		}
	}
	labtest.Must(t, m.leftovers(ctx))
}

func TestBenchNamesAnUnknownWorkload(t *testing.T) {
	ctx := deadline(t, time.Minute)
	_, err := newMachine(ctx, t).Run(ctx, labtest.Binary(t), "bench", "--only", "local-udp,vxlan-upd")
	if err == nil || !strings.Contains(err.Error(), `no workload "vxlan-upd"; choose from: vxlan-udp,`) {
		t.Errorf("got %v, want an error that names the workload and the choices", err)
	}
}

func TestBenchNamesMissingAgents(t *testing.T) {
	ctx := deadline(t, time.Minute)
	_, err := newMachine(ctx, t).Run(ctx, labtest.Binary(t), "bench", "--agents", "/run/absent")
	if err == nil || !strings.Contains(err.Error(), `--agents must name a shunt program: exec: "/run/absent"`) {
		t.Errorf("got %v, want an error that names the flag and the file", err)
	}
}
