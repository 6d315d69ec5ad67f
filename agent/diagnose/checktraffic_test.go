package diagnose

import (
	"strings"
	"testing"

	"shunt/agent/model"
)

func TestAPortThatWouldBeginToBeFilteredIsNamed(t *testing.T) {
	for name, c := range map[string]struct {
		takeover takeover
		present  portFirewall
		severity Severity
		text     string
	}{
		"an unset driver":                {takeover{firewall: model.OVSFirewall}, portFirewall{}, SeverityError, "unset firewall_driver"},
		"an unset driver, and a bridge":  {takeover{firewall: model.OVSFirewall}, portFirewall{bridged: true}, SeverityError, "unset"},
		"an unset driver, once in force": {takeover: takeover{firewall: model.OVSFirewall}, present: portFirewall{flows: true}},
		"a chosen driver":                {takeover{firewall: model.OVSFirewall, chosen: true}, portFirewall{}, SeverityWarning, "and would"},
		"hybrid, plugged directly":       {takeover{firewall: model.HybridFirewall, chosen: true}, portFirewall{}, SeverityError, "no Linux bridge"},
		"hybrid, behind a bridge":        {takeover: takeover{firewall: model.HybridFirewall, chosen: true}, present: portFirewall{bridged: true}},
		"no firewall, as before":         {takeover: takeover{firewall: model.NoFirewall, chosen: true}},
	} {
		changes := c.takeover.changes(&model.Port{}, c.present)
		if got := append(changes, trafficChange{})[0]; len(changes) > 1 || got.severity != c.severity || !strings.Contains(got.text, c.text) {
			t.Errorf("%s: got %+v, want %s %q", name, changes, c.severity, c.text)
		}
	}
}
