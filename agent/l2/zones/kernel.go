package zones

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/nfnetlink"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
)

// statusAssured is set on a connection that has been answered and gone on, as in linux/netfilter/nf_conntrack_common.h.
const statusAssured = 1 << 2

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
	if errors.Is(err, unix.ENOENT) {
		return 0, 0, nil // The module is loaded when the first port needs it.
	}
	return count, capacity, err
}

func (t kernelTable) count(context.Context, int) (map[model.Zone]int, error) {
	var socket nfnetlink.Socket
	defer socket.Close()
	held := map[model.Zone]int{}
	return held, dump(&socket, func(_ uint8, zone model.Zone, _ nfnetlink.Attributes) {
		if ours := t.vlans && isLocalVLAN(zone) || t.ports && zone > model.Zone(model.DeadVLAN); !ours {
			zone = 0
		}
		held[zone]++
	})
}

// evict deletes first the connections that were never established, and then those of the busiest source.
func (kernelTable) evict(ctx context.Context, zone model.Zone, _, keep int) error {
	type connection struct {
		family      uint8
		assured     uint32
		source      string
		tuple, zone []byte
	}
	var (
		socket nfnetlink.Socket
		all    []connection
		opened = map[string]int{}
	)
	defer socket.Close()
	err := dump(&socket, func(family uint8, in model.Zone, entry nfnetlink.Attributes) {
		if in != zone {
			return
		}
		tuple, field := entry.Get(nl.CTA_TUPLE_ORIG), nl.CTA_IP_V4_SRC
		if family == unix.AF_INET6 {
			field = nl.CTA_IP_V6_SRC
		}
		c := connection{
			family: family, assured: entry.Get(nl.CTA_STATUS).Number() & statusAssured, source: string(tuple.Get(nl.CTA_TUPLE_IP).Get(field)),
			tuple: slices.Clone(tuple), zone: slices.Clone(entry.Get(nl.CTA_ZONE)),
		}
		all = append(all, c)
		opened[c.source]++
	})
	if err != nil {
		return err
	}
	slices.SortFunc(all, func(a, b connection) int {
		return cmp.Or(cmp.Compare(a.assured, b.assured), cmp.Compare(opened[b.source], opened[a.source]))
	})
	for _, c := range all[:max(0, len(all)-keep)] {
		request := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, c.family,
			nl.NewRtAttr(nl.CTA_TUPLE_ORIG|unix.NLA_F_NESTED, c.tuple), nl.NewRtAttr(nl.CTA_ZONE, c.zone))
		if err := cmp.Or(ctx.Err(), socket.Execute(request, nil)); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete a connection of zone %d: %w", zone, err)
		}
	}
	return nil
}

// dump makes do with a list that the table's changes have disturbed, since a table that is being flooded gives no other.
func dump(socket *nfnetlink.Socket, visit func(family uint8, zone model.Zone, entry nfnetlink.Attributes)) error {
	request := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err := socket.Execute(request, func(family uint8, entry nfnetlink.Attributes) {
		visit(family, model.Zone(entry.Get(nl.CTA_ZONE).Number()), entry)
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return fmt.Errorf("list the kernel's connections: %w", err)
	}
	return nil
}
