package strongswan

import (
	"errors"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
)

// routingTable is where charon puts its routes to the peers' subnets.
const routingTable = 220

// clearKernel removes all that a daemon puts into a namespace.
func clearKernel(ns *netns.Namespace) error {
	err := ns.Do(func() error { return errors.Join(netlink.XfrmStateFlush(0), netlink.XfrmPolicyFlush()) })
	if errors.Is(err, unix.EPROTONOSUPPORT) { // The kernel has no IPsec.
		err = nil
	}
	routes, errRoutes := netdev.Consistent(func() ([]netlink.Route, error) {
		return ns.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: routingTable}, netlink.RT_FILTER_TABLE)
	})
	rules, errRules := netdev.Consistent(func() ([]netlink.Rule, error) {
		return ns.RuleListFiltered(netlink.FAMILY_ALL, &netlink.Rule{Table: routingTable}, netlink.RT_FILTER_TABLE)
	})
	errs := []error{err, errRoutes, errRules}
	for _, route := range routes {
		route.Flags = 0 // The kernel reports flags that it does not take.
		errs = append(errs, ns.RouteDel(&route))
	}
	for _, rule := range rules {
		errs = append(errs, ns.RuleDel(&rule))
	}
	return errors.Join(errs...)
}
