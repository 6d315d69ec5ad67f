package dhcp

import (
	"cmp"
	"fmt"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Status may be called from any goroutine.
func (a *Agent) Status() admin.DHCPStatus {
	answer := make(chan admin.DHCPStatus, 1)
	var status admin.DHCPStatus
	if a.tasks.Do(func() { answer <- a.status() }) {
		status = <-answer
	}
	if err := a.node.Hung(); err != nil {
		status.Sync.InSync, status.Sync.Error = false, err.Error()
	}
	status.Host, status.Source, status.Warnings = a.config.Settings.Host, a.source.Status(), a.config.Warnings
	return status
}

func (a *Agent) status() admin.DHCPStatus {
	status := admin.DHCPStatus{Networks: []admin.DHCPNetwork{}}
	behind, _ := a.queue.Backlog()
	status.Sync = admin.Sync{InSync: behind == 0 && a.listing.Idle(), Revision: a.applied}
	a.noteWaiting(&status.Sync)
	failure := a.listing.Err
	for _, id := range set.Sorted(a.queue.Entries) {
		e := a.queue.Entries[id]
		if err := cmp.Or(e.Work.Err, e.Fetch.Err); err != nil && failure == nil {
			failure = fmt.Errorf("network %s: %w", id, err)
		}
		network := describe(id, e.Want, e.built)
		switch up := network.State == admin.NetworkUp; {
		case up && e.Want == nil && e.AsOf != 0:
			continue
		case up && len(network.Devices) == 0:
			network.State = admin.NetworkWaiting
		case up && a.unwired(e.built.plan):
			network.State = admin.NetworkUnwired
		}
		status.Networks = append(status.Networks, network)
	}
	if failure != nil {
		status.Sync.Error = failure.Error()
	}
	return status
}

func (a *Agent) noteWaiting(sync *admin.Sync) {
	label := func(id model.NetworkID) string {
		if want := a.queue.Entries[id].Want; want != nil {
			return model.Label(id, want.Name)
		}
		return string(id)
	}
	outdated, unbuilt := a.queue.Unsettled()
	sync.Await(!a.listing.Idle(), "the server to list the node's networks")
	admin.AwaitEach(sync, "the server to answer for network %s", outdated, label)
	admin.AwaitEach(sync, "network %s to be brought up to date", unbuilt, label)
}

// describe takes a network for up unless it has failed or is refused.
func describe(id model.NetworkID, want *model.DHCPNetwork, done outcome) admin.DHCPNetwork {
	status := admin.DHCPNetwork{ID: id, State: admin.NetworkUp}
	if want != nil {
		status.Name, done.err = want.Name, cmp.Or(done.err, want.Incomplete)
	}
	if done.refusal != nil {
		status.State, status.Error = admin.NetworkRefused, done.refusal.Error()
	} else if done.err != nil {
		status.State, status.Error = admin.NetworkFailed, done.err.Error()
	}
	if built := done.plan; built != nil {
		status.Ports, status.Metadata, status.Warnings = len(built.Ready), built.Proxy.Config != "", built.Warnings
		for _, server := range built.Servers {
			status.Devices = append(status.Devices, server.Device)
			for _, address := range server.Addresses {
				if addr := address.Addr(); addr != model.MetadataIPv4 && addr != model.MetadataIPv6 {
					status.Addresses = append(status.Addresses, addr)
				}
			}
		}
	}
	return status
}
