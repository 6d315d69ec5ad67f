//go:build e2e && stock

package neutron

import (
	"testing"

	"shunt/agent/model"
)

func TestTakeoverAndRollback(t *testing.T) {
	for firewall, options := range firewalls {
		t.Run(string(firewall), func(t *testing.T) {
			// Falling idle takes a minute, and does not depend on the firewall.
			newTakeover(t, withL2Population+options).test(firewall == model.OVSFirewall)
		})
	}
}
