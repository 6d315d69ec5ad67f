package diagnose

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"

	"shunt/agent/linux/iptables"
	"shunt/agent/model"
	neutronmetering "shunt/agent/source/neutron/metering"
)

// ReadLabels returns the routers that have metering labels. It is told whether the node serves distributed ones.
type ReadLabels = func(ctx context.Context, distributed bool) ([]model.MeteredRouter, error)

// meteringNode checks the node for the metering agent.
func (c *checker) meteringNode(ctx context.Context, request Request) {
	const subject = "labels"
	c.writable("[shunt] run_dir", c.RunDir)
	c.writable("[DEFAULT] state_path", filepath.Dir(c.Metering.LedgerPath))
	c.notifications(ctx)
	ready := true
	for _, name := range iptables.Programs([]model.Family{model.IPv4}) {
		ready = c.program(SeverityError, name, "handles the rules that count") && ready
	}
	if !c.mayDryRun(subject, ready) {
		return
	}
	outcome, err := request.Metering(ctx, c.Settings, func(ctx context.Context, distributed bool) ([]model.MeteredRouter, error) {
		if c.Topology != nil {
			return c.Topology.MeteredRouters(), nil
		}
		return neutronmetering.Read(ctx, c.server, c.Host, distributed)
	})
	if err != nil {
		c.fail(subject, "cannot work out what the agent would do: "+err.Error(),
			"add metering to neutron-server's service_plugins, and run with the metering agent's privileges and mounts")
		return
	}
	c.pass(subject, fmt.Sprintf("%d of the node's routers would be metered", len(outcome.Routers)))
	var partial grouped
	for _, router := range outcome.Routers {
		for _, warning := range router.Warnings {
			partial.add(warning, string(router.ID))
		}
	}
	for _, line := range partial.lines() {
		c.warn(subject, line, "delete or correct that rule; the others would count")
	}
	c.addChanges(outcome.Changes)
}

func (c *checker) notifications(ctx context.Context) {
	const subject = "notifications"
	notifier, err := neutronmetering.NewNotifier(c.Host, c.Notifications, c.NotificationBroker, slog.New(slog.DiscardHandler))
	if err != nil {
		c.fail(subject, err.Error(), "correct [oslo_messaging_notifications] transport_url")
		return
	}
	for _, login := range notifier.TryLogins(ctx) {
		if login.Err == nil {
			c.pass(subject, "logged in to "+login.Broker)
		} else {
			c.fail(subject, fmt.Sprintf("%s: %v", login.Broker, login.Err), "check [oslo_messaging_notifications] transport_url, and that its broker runs")
		}
	}
}
