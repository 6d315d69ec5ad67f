//go:build e2e && stock && soak

package neutron

import "testing"

func TestRoutersBesideAStockAgent(t *testing.T) {
	t.Run("beside stock L2", func(t *testing.T) { testRouters(t, stockL2, shuntL3) })
	t.Run("beside stock L3", func(t *testing.T) { testRouters(t, shuntL2, stockL3) })
}
