package config_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"shunt/agent/config"
)

func shuntSection(t *testing.T, options string) *config.Config {
	t.Helper()
	path := filepath.Join(t.TempDir(), "neutron.conf")
	if err := os.WriteFile(path, []byte("[shunt]\n"+options+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	conf, err := config.Load([]config.Source{{Path: path}})
	if err != nil {
		t.Fatal(err)
	}
	return conf
}

func TestMonitoring(t *testing.T) {
	at := func(address string, stall time.Duration) config.Monitoring {
		return config.Monitoring{Address: netip.MustParseAddrPort(address), StallTimeout: stall}
	}
	l2, l3 := at("127.0.0.1:19702", 6*time.Minute), at("127.0.0.1:19703", 6*time.Minute)
	for options, want := range map[string][2]config.Monitoring{
		"":                              {l2, l3},
		"l2_metrics_address =":          {{StallTimeout: 6 * time.Minute}, l3},
		"l3_metrics_address = [::]:900": {l2, at("[::]:900", 6*time.Minute)},
		"stall_timeout = 30":            {at("127.0.0.1:19702", 30*time.Second), at("127.0.0.1:19703", 30*time.Second)},
	} {
		conf := shuntSection(t, options)
		if got, err := conf.SwitchMonitoring(); err != nil || got != want[0] {
			t.Errorf("%q, L2: got %v, %v; want %v", options, got, err, want[0])
		}
		if got, err := conf.RouterMonitoring(); err != nil || got != want[1] {
			t.Errorf("%q, L3: got %v, %v; want %v", options, got, err, want[1])
		}
	}
}

func TestBadMonitoringIsNamed(t *testing.T) {
	for name, values := range map[string][]string{
		"l2_metrics_address": {"9000", ":9000", "localhost:9000", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536"},
		"stall_timeout":      {"0", "soon"},
	} {
		for _, value := range values {
			_, err := shuntSection(t, name+" = "+value).SwitchMonitoring()
			if err == nil || !strings.Contains(err.Error(), "neutron.conf:2: [shunt] "+name) {
				t.Errorf("%s = %s: %v", name, value, err)
			}
		}
	}
}
