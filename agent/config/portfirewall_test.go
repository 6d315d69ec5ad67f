package config

import (
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
)

func TestTheDriverOfFirewallGroups(t *testing.T) {
	const on, ovs = "[agent]\nextensions = fwaas_v2\n", "[fwaas]\nfirewall_l2_driver = ovs\n"
	for options, want := range map[string]model.FirewallGroupDriver{
		ovs: "", on: model.NoopGroupDriver, on + ovs: model.OVSGroupDriver,
		on + ovs + "[securitygroup]\nfirewall_driver = noop":      model.OVSGroupDriver,
		on + "[securitygroup]\nfirewall_driver = iptables_hybrid": model.NoopGroupDriver,
	} {
		if settings, err := load(t, options).Switch(); err != nil || settings.FirewallGroups != want {
			t.Errorf("%q: got %q, %v; want %q", options, settings.FirewallGroups, err, want)
		}
	}
	for options, want := range map[string]string{
		on + ovs + "[securitygroup]\nfirewall_driver = iptables_hybrid": "does not work with [securitygroup] firewall_driver = iptables_hybrid",
		on + "[fwaas]\nfirewall_l2_driver = ovn":                        `"ovn" is not a driver for firewall groups`,
	} {
		if _, err := load(t, options).Switch(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v, want %s", options, err, want)
		}
	}
}
