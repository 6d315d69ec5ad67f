package apply

import (
	"context"
	"fmt"
	"slices"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/dhcp/plan"
	"shunt/agent/model"
)

// The programs that release a lease in its client's name.
const (
	ReleaseIPv4 = "dhcp_release"
	ReleaseIPv6 = "dhcp_release6"
)

const (
	// releasePatience bounds all of one pass's releases. A restart takes less.
	releasePatience = 2 * time.Second
	releasePoll     = 2 * time.Millisecond
)

func readLeases(server *plan.Server) plan.Leases {
	return plan.ParseLeases(read(server.Path, plan.LeasesFile))
}

func (p *pass) compareLeases(ctx context.Context, server *plan.Server, state *dnsmasq) {
	leases := readLeases(server)
	stale := server.Stale(leases)
	if len(stale) == 0 {
		return
	}
	var changes []model.Change
	for _, lease := range stale {
		changes = append(changes, model.Change{Action: model.Remove, Kind: "lease", Text: lease.Address.String()})
	}
	p.Step(func() error {
		if err := p.release(ctx, server, stale, leases.ServerID); err != nil {
			p.node.log.Warn("cannot release leases; restarting dnsmasq without them", "network", p.id, "error", err)
			return p.start(ctx, server, state)
		}
		return nil
	}, changes...)
}

// release returns once dnsmasq has let go of the leases.
func (p *pass) release(ctx context.Context, server *plan.Server, stale []plan.Lease, serverID string) error {
	ctx, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	for _, lease := range stale {
		command := []string{ReleaseIPv4, server.Device, lease.Address.String(), lease.Holder, lease.ClientID}
		if lease.Address.Is6() {
			command = []string{ReleaseIPv6, "--iface", server.Device, "--ip", lease.Address.String(),
				"--client-id", lease.ClientID, "--server-id", serverID, "--iaid", lease.Holder}
		}
		if _, _, err := p.NS.Run(ctx, "", command[0], command[1:]...); err != nil {
			return err
		}
	}
	for {
		held := readLeases(server).All
		i := slices.IndexFunc(held, func(l plan.Lease) bool { return slices.ContainsFunc(stale, l.SameAs) })
		if i < 0 {
			return nil
		}
		if !backoff.Sleep(ctx, releasePoll) {
			return fmt.Errorf("dnsmasq still holds %s", held[i].Address)
		}
	}
}
