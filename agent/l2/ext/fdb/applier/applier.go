// Package applier writes the entries that package fdb has planned. One that cannot be written is reported and tried
// again, but keeps no port from being wired.
package applier

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/fdb"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// recordPrefix begins the keys of the integration bridge's external_ids that name the agent's entries, as in
// shunt-fdb:NIC:MAC. A NIC has others' entries too, and a port may go while no agent runs.
const recordPrefix = "shunt-fdb:"

func recordOf(entry fdb.Entry) string { return recordPrefix + entry.NIC + ":" + entry.MAC.String() }

func parseRecord(key string) (fdb.Entry, bool) {
	rest, ours := strings.CutPrefix(key, recordPrefix)
	nic, text, _ := strings.Cut(rest, ":")
	mac, err := model.ParseMAC(text)
	return fdb.Entry{NIC: nic, MAC: mac}, ours && err == nil
}

// Extension is the fdb extension with its applier.
type Extension struct{ fdb.Extension }

// New returns the extension.
func New() *Extension { return new(Extension) }

// Observe has the NICs read again, since they lose their entries without an event.
func (e *Extension) Observe(_ context.Context, _ apply.Switch, again bool) error {
	e.Due = e.Due || again
	return nil
}

// Diff writes the entries once the ports carry traffic.
func (e *Extension) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	if stage != apply.AfterFlows || !e.Due {
		return apply.Diff{}
	}
	bridge, _ := sw.DB.Bridge(sw.State.Settings.OVS.IntegrationBridge)
	c := comparison{tables: map[string]table{}, claimed: map[string]string{}, released: map[string]string{}}
	for entry := range e.Entries {
		c.want(entry, true)
		if key := recordOf(entry); bridge.ExternalIDs[key] == "" {
			c.claimed[key] = "true"
		}
	}
	for key := range bridge.ExternalIDs {
		if entry, ok := parseRecord(key); ok && e.Entries[entry] == nil && c.want(entry, false) {
			c.released[key] = ""
		}
	}
	record := func(ctx context.Context, ids map[string]string) error {
		var txn ovs.Txn
		txn.SetBridgeIDs(bridge.Name, ids)
		if commit := sw.Transaction("record the NICs' FDB entries", &txn).Commit; commit != nil {
			return commit(ctx)
		}
		return nil
	}
	// An entry is recorded for as long as it may exist.
	return apply.Diff{Optional: true, Changes: apply.Known(c.changes), Commit: func(ctx context.Context) error {
		if err := record(ctx, c.claimed); err != nil {
			return err
		}
		var errs []error
		for _, write := range c.writes {
			errs = append(errs, write())
		}
		err := errors.Join(errs...)
		if err == nil {
			err = record(ctx, c.released)
		}
		err = errors.Join(err, c.unread)
		e.Due = err != nil
		return err
	}}
}

// comparison is one of the NICs with what they should have.
type comparison struct {
	tables map[string]table
	// unread says why some wanted entries could not be compared.
	unread  error
	changes []model.Change
	writes  []func() error
	// claimed and released are the records to add and to remove.
	claimed, released map[string]string
}

type table struct {
	macs set.Of[model.MAC]
	err  error
}

// want notes what makes an entry present or absent, and reports whether that is known.
func (c *comparison) want(entry fdb.Entry, present bool) bool {
	t, read := c.tables[entry.NIC]
	if !read {
		t.macs, t.err = netdev.OwnFDB(entry.NIC)
		c.tables[entry.NIC] = t
		if present {
			c.unread = errors.Join(c.unread, t.err)
		}
	}
	if t.err == nil && t.macs.Has(entry.MAC) != present {
		change := model.Change{Place: entry.NIC, Action: model.Remove, Kind: "FDB entry", Text: fmt.Sprint(entry.MAC, " self permanent")}
		if present {
			change.Action = model.Add
		}
		c.changes = append(c.changes, change)
		c.writes = append(c.writes, func() error { return netdev.SetOwnFDB(entry.NIC, entry.MAC, present) })
	}
	return t.err == nil
}
