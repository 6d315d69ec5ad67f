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

func TestRoutersBesideAStockAgent(t *testing.T) {
	t.Run("beside stock L2", func(t *testing.T) { testRouters(t, stockL2, shuntL3) })
	t.Run("beside stock L3", func(t *testing.T) { testRouters(t, shuntL2, stockL3) })
}
