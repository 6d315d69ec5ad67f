package daemon

import (
	"context"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// Launch starts a daemon that has no ConfigFile, and waits for its pidfile.
func Launch(ctx context.Context, ns *netns.Namespace, d model.Daemon) error {
	if err := ns.Detach(ctx, tag(d), string(d.Service), d.Args...); err != nil {
		return err
	}
	return Await(ctx, d)
}
