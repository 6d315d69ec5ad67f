package host

import (
	"context"
	"errors"

	"shunt/agent/linux/daemon"
	xtables "shunt/agent/linux/iptables"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/router"
)

// DeadDaemons returns the daemons that should run by plan, and do not.
func DeadDaemons(plan *router.Plan) []model.Service {
	var dead []model.Service
	for _, ns := range plan.Namespaces() {
		for _, d := range allDaemons(ns) {
			if d.Config != "" && daemon.PID(d) == 0 {
				dead = append(dead, d.Service)
			}
		}
	}
	return dead
}

func allDaemons(ns *router.Namespace) []model.Daemon {
	if e := ns.Election; e != nil {
		return append([]model.Daemon{e.Keepalived, e.Conntrackd, e.Monitor}, ns.Daemons...)
	}
	return ns.Daemons
}

func (p *pass) applyDaemon(ctx context.Context, d model.Daemon) error {
	p.Changed = p.Changed || d.Config != "" && (daemon.PID(d) == 0 || !daemon.Current(d))
	return p.node.daemons.Apply(ctx, p.ns, d)
}

// DescribeNamespace returns a named namespace's devices, addresses, neighbours, routes and iptables rules, for people.
// With an error it returns what it could read.
func DescribeNamespace(ctx context.Context, name string) (string, error) {
	ns, err := netns.Open(name)
	if err != nil {
		return "", err
	}
	defer ns.Close()
	text, err := netdev.Describe(ns.Handle)
	for _, family := range sysctl.Families() {
		rules, saveErr := xtables.Describe(ctx, ns, family)
		text, err = text+"\n"+rules, errors.Join(err, saveErr)
	}
	return text, err
}
