package vswitch

import (
	"maps"
	"testing"

	"shunt/agent/model"
	"shunt/flows"
)

func TestMetersAreRecordedWhereTheReleaseLooks(t *testing.T) {
	type records = map[string]string
	packets := flows.Meters{Egress: 7}
	for name, c := range map[string]struct {
		release    model.Release
		meters     flows.Meters
		have, want records
	}{
		"new, under Zed or 2023.1": {model.Zed, packets, nil, records{"p_egress": "7", "pps_p_egress": "7"}},
		"taken over from Zed":      {model.Zed, packets, records{"p_egress": "7"}, nil},
		"taken over from 2023.1":   {model.Zed, packets, records{"pps_p_egress": "7"}, nil},
		"after an upgrade":         {model.Release2024_2, packets, records{"p_egress": "7"}, records{"p_egress": "", "pps_p_egress": "7"}},
		"bandwidth":                {model.Release2024_2, flows.Meters{IngressBandwidth: 8}, nil, records{"bps_p_ingress": "8"}},
		"removed":                  {model.Zed, flows.Meters{}, records{"p_ingress": "1", "bps_p_egress": "2"}, records{"p_ingress": "", "bps_p_egress": ""}},
	} {
		p := ShapedPort{Meters: c.meters, Release: c.release}
		p.ExternalIDs, p.Port.OtherConfig = records{PortIDKey: "p"}, records{}
		maps.Copy(p.Port.OtherConfig, c.have)
		got := p.MeterRecords()
		maps.Copy(p.Port.OtherConfig, got)
		if !maps.Equal(got, c.want) || p.RecordedMeters() != c.meters || len(p.MeterRecords()) > 0 {
			t.Errorf("%s: wrote %v, want %v; read %v back, and then wrote %v", name, got, c.want, p.RecordedMeters(), p.MeterRecords())
		}
	}
}
