package apply

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/daemon"
)

// reloadsTags reports whether the installed dnsmasq can read its hosts again once one with a tag has asked for a lease.
// Before version 2.91 it then frees memory that is not its own, and often dies of that. An unknown version is trusted.
func reloadsTags() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	output, _ := exec.CommandContext(ctx, string(plan.Service), "--version").Output()
	var minor int
	_, err := fmt.Sscanf(string(output), "Dnsmasq version 2.%d", &minor)
	return err != nil || minor >= 91
}

// mayReload reports whether a server's dnsmasq can be sent SIGHUP, with the hosts that it has and those that it is to get.
func (n *Node) mayReload(server *plan.Server) bool {
	return !strings.Contains(read(server.Path, plan.HostsFile)+server.Files[plan.HostsFile], ",set:") || n.reloadsTags()
}

const (
	// reloadPatience is for a dnsmasq that is too busy ever to sleep. It sees to a signal before the next packet.
	reloadPatience = 200 * time.Millisecond
	reloadPoll     = time.Millisecond
)

// reload returns once dnsmasq has read its files and sleeps again, or else has been started anew.
func (p *pass) reload(ctx context.Context, server *plan.Server, state *dnsmasq, pid int) error {
	if err := p.node.Daemons.Reload(ctx, server.Dnsmasq); err != nil {
		return err
	}
	patience, cancel := context.WithTimeout(ctx, reloadPatience)
	defer cancel()
	for daemon.PID(server.Dnsmasq) != 0 {
		if strings.Contains(read(fmt.Sprint("/proc/", pid), "status"), "\nState:\tS") || !backoff.Sleep(patience, reloadPoll) {
			state.adopted, state.loaded = true, true
			return nil
		}
	}
	p.node.log.Error("dnsmasq has died while reading its files; starting it again", "network", p.id)
	return p.start(ctx, server, state)
}
