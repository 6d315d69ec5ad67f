package loader

import (
	"shunt/bpf"
	"shunt/maps"
)

// OverLimit returns how many packets the hooks have dropped since a port's limits last changed. It leaves out those that
// the port's qdisc has counted too. It may be called from any goroutine.
func (f *FastPath) OverLimit(port *maps.Attachment) (dropped uint64, limited bool) {
	var budgets bpf.ShuntBudgets
	if f.collection.Maps[bpf.ShuntMapBudgets].Lookup(port.BudgetKey(), &budgets) != nil {
		return 0, false
	}
	if HasTCX() {
		dropped = budgets.DroppedSent
	}
	return dropped + budgets.DroppedReceived, true
}

// SetMetersReceived says whether any port has a meter on what it receives. Without one, no packet looks for it.
func (s *Switch) SetMetersReceived(metered bool) error {
	if s.fastPath.node.MetersReceived == metered {
		return nil
	}
	s.fastPath.node.MetersReceived = metered
	return s.fastPath.writeNode()
}
