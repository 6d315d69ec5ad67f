package diagnose

import (
	"context"
	"errors"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
)

// describeNamespace returns a named namespace's devices, addresses, neighbours, routes and iptables rules, for people.
// With an error it returns what it could read.
func describeNamespace(ctx context.Context, name string) (string, error) {
	ns, err := netns.Open(name)
	if err != nil {
		return "", err
	}
	defer ns.Close()
	text, err := netdev.Describe(ns.Handle)
	for _, family := range sysctl.Families() {
		rules, saveErr := iptables.Describe(ctx, ns, family)
		text, err = text+"\n"+rules, errors.Join(err, saveErr)
	}
	return text, err
}
