//go:build e2e && stock

package neutron

import "testing"

// The records of both agents have to match one pattern, and go into one file.
func TestSecurityGroupLogIsTheStockAgents(t *testing.T) {
	a := newSite(t).newAudit(stockL2)
	log, _ := a.logsBothVerdicts()
	a.swap(a.node, stockL2, shuntL2)
	a.awaitLoggedPorts(1)
	a.explains(log, false)
}
