package zones

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"strconv"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
)

// kernelTable is the connection table of the agent's network namespace. A router's namespace has a count of its own.
type kernelTable struct {
	// vlans and ports say which zones are the firewall's: those of the local VLANs, and those above them.
	vlans, ports bool
}

func (kernelTable) usage(context.Context) (count, capacity int, err error) {
	read := func(name string) (int, error) {
		text, err := sysctl.Get("net/netfilter/nf_conntrack_" + name)
		if err != nil {
			return 0, err
		}
		return strconv.Atoi(text)
	}
	if count, err = read("count"); err == nil {
		capacity, err = read("max")
	}
	if errors.Is(err, fs.ErrNotExist) {
		return 0, 0, nil // The module is loaded when the first port needs it.
	}
	return count, capacity, err
}

func (t kernelTable) count(context.Context, int) (map[model.Zone]int, error) {
	var table conntrack.Table
	defer table.Close()
	held := map[model.Zone]int{}
	_, err := table.Find(func(entry conntrack.Entry) bool {
		if t.vlans && isLocalVLAN(entry.Zone) || t.ports && entry.Zone > model.Zone(model.DeadVLAN) {
			held[entry.Zone]++
		} else {
			held[0]++
		}
		return false
	})
	return held, err
}

// evict deletes first the connections that were never established, and then those of the busiest source.
func (kernelTable) evict(ctx context.Context, zone model.Zone, _, keep int) error {
	var table conntrack.Table
	defer table.Close()
	entries, err := table.Find(func(entry conntrack.Entry) bool { return entry.Zone == zone })
	if err != nil {
		return err
	}
	for _, entry := range inOrderOfEviction(entries)[:max(0, len(entries)-keep)] {
		if err := cmp.Or(ctx.Err(), table.Delete(entry)); err != nil {
			return err
		}
	}
	return nil
}

func inOrderOfEviction(entries []conntrack.Entry) []conntrack.Entry {
	opened := map[netip.Addr]int{}
	for _, entry := range entries {
		opened[entry.Original.Source.Addr()]++
	}
	slices.SortFunc(entries, func(a, b conntrack.Entry) int {
		switch {
		case a.Assured == b.Assured:
			return cmp.Compare(opened[b.Original.Source.Addr()], opened[a.Original.Source.Addr()])
		case a.Assured:
			return 1
		}
		return -1
	})
	return entries
}
