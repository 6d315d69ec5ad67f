package config_test

import (
	"fmt"
	"strings"
	"testing"
)

func TestOnlyStrongSwanWithItsOwnTemplatesIsTaken(t *testing.T) {
	const (
		on         = "[agent]\nextensions = vpnaas\n"
		driver     = "[vpnagent]\nvpn_device_driver = neutron_vpnaas.services.vpn.device_drivers."
		strongSwan = driver + "strongswan_ipsec.StrongSwanDriver\n"
		libreswan  = driver + "libreswan_ipsec.LibreSwanDriver\n"
		template   = "[strongswan]\nipsec_config_template = "
	)
	for text, want := range map[string]string{
		on + strongSwan:                        "<nil>",
		libreswan + template + "/etc/mine":     "<nil>",
		on + driver + "ipsec.OpenSwanDriver":   `OpenSwanDriver" is not the VPN driver`,
		on + libreswan + strongSwan:            `LibreSwanDriver" is not the VPN driver`,
		on + strongSwan + template + "/etc/my": "[strongswan] ipsec_config_template: Shunt reads no templates",
		on + strongSwan + template + "/x/device_drivers/template/strongswan/ipsec.conf.template": "<nil>",
	} {
		settings, _, err := routerSettings(t, text)
		if !strings.Contains(fmt.Sprint(err), want) || settings.Extensions.VPN != strings.HasPrefix(text, on) {
			t.Errorf("%q gives %v and %+v, want %s", text, err, settings.Extensions, want)
		}
	}
}
