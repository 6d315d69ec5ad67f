// Package conntrack reads and changes the kernel's connection tracking table, and its settings.
//
// It writes its own requests, because no library has a dump that streams, a masked change of the mark, or a change of
// TCP flags that leaves the state to the packets.
package conntrack

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/nfnetlink"
	"shunt/agent/model"
)

// Table is the table of the namespace in which it is first used. The zero Table is ready for one goroutine.
type Table struct {
	socket nfnetlink.Socket
	writer *writer
}

// Close may be called on a table that was never used.
func (t *Table) Close() {
	t.socket.Close()
	if t.writer != nil {
		unix.Close(t.writer.fd)
	}
}

func request(command, flags int, family uint8, data ...*nl.RtAttr) *nl.NetlinkRequest {
	return nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, command, flags, family, data...)
}

// Get returns the entry that has a TCP or UDP tuple in either of its directions.
func (t *Table) Get(zone model.Zone, tuple model.Tuple) (entry Entry, found bool, err error) {
	family, key := encodeTuple(tuple)
	// The kernel marks its one reply as a part of several, and only the acknowledgement ends them.
	get := request(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK, family, key, zoneAttribute(zone))
	err = t.socket.Execute(get, func(family uint8, reply nfnetlink.Attributes) { entry, found = decodeEntry(family, reply), true })
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return Entry{}, false, fmt.Errorf("look up the connection from %s to %s: %w", tuple.Source, tuple.Destination, err)
	}
	return entry, found, nil
}

// Find goes through the table and returns the entries that match. match may be shown an entry more than once.
func (t *Table) Find(match func(Entry) bool) ([]Entry, error) {
	entries, err := netdev.Consistent(func() (entries []Entry, err error) {
		dump := request(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC)
		err = t.socket.Execute(dump, func(family uint8, reply nfnetlink.Attributes) {
			if entry := decodeEntry(family, reply); match(entry) {
				entry.key = slices.Clone(entry.key)
				entries = append(entries, entry)
			}
		})
		return entries, err
	})
	if err != nil {
		return nil, fmt.Errorf("list connections: %w", err)
	}
	return entries, nil
}

// Change is what Update does to an entry. A zero field changes nothing.
type Change struct {
	// Timeout is rounded up to whole seconds.
	Timeout time.Duration
	// The bits of MarkMask are taken from Mark.
	Mark, MarkMask uint32
	State          TCPState
	// Set and Clear apply to both directions.
	Set, Clear TCPFlags
}

func (c Change) attributes() (data []*nl.RtAttr) {
	if c.Timeout > 0 {
		data = append(data, nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(uint32((c.Timeout+time.Second-1)/time.Second))))
	}
	if c.MarkMask != 0 {
		data = append(data, nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(c.Mark&c.MarkMask)), nl.NewRtAttr(ctaMarkMask, nl.BEUint32Attr(c.MarkMask)))
	}
	if c.State == 0 && c.Set|c.Clear == 0 {
		return data
	}
	info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
	tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
	if c.State != 0 {
		tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_STATE, []byte{byte(c.State)})
	}
	valueAndMask := []byte{byte(c.Set), byte(c.Set | c.Clear)}
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, valueAndMask)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, valueAndMask)
	return append(data, info)
}

// Update changes an entry that Get or Find has returned. It is no error if the entry has gone since.
func (t *Table) Update(entry Entry, change Change) error {
	if change == (Change{}) {
		return nil
	}
	return t.edit("change", nl.IPCTNL_MSG_CT_NEW, entry, change.attributes()...)
}

// Delete removes an entry that Get or Find has returned. It is no error if the entry has gone since.
func (t *Table) Delete(entry Entry) error { return t.edit("delete", nl.IPCTNL_MSG_CT_DELETE, entry) }

func (t *Table) edit(verb string, command int, entry Entry, data ...*nl.RtAttr) error {
	data = append(data, nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, entry.key), zoneAttribute(entry.Zone))
	if err := t.socket.Execute(request(command, unix.NLM_F_ACK, entry.family, data...), nil); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%s the connection from %s to %s: %w", verb, entry.Original.Source, entry.Original.Destination, err)
	}
	return nil
}

func zoneAttribute(zone model.Zone) *nl.RtAttr {
	return nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(uint16(zone)))
}
