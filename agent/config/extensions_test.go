package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestARefusedExtensionGetsTheRightAdvice(t *testing.T) {
	for _, c := range []struct {
		agent      agents
		name, want string
	}{
		{l2Only, "port_forwarding", "pass --agent l3-agent"},
		{l3Only, "qos", "pass --agent l2-agent"},
		{l2Only, "QoS", `the nearest name is "qos"`},
		{l3Only, "port-forwading", `the nearest name is "port_forwarding"`},
		{l3Only, "vpnass", `the nearest name is "vpnaas"`},
		{l2Only, "taas", "not an extension that Shunt implements"},
		{l3Only, "fwaas_v2\n[fwaas]\nenabled = true\ndriver = other", `"other" is not the firewall driver that Shunt implements`},
	} {
		err := readAll(load(t, everythingOn, "[agent]\nextensions = "+c.name))[c.agent]
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s for the %s agent: got %v, want %s", c.name, c.agent, err, c.want)
		}
	}
}
