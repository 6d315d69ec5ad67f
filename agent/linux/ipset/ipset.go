// Package ipset reads and writes ipsets of the type hash:net.
//
// The requests are written by hand because the netlink package opens a socket for each, and prints a complaint about
// every set that a recent ipset program has made.
package ipset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/nfnetlink"
	"shunt/agent/model"
)

// ErrInUse is what Destroy fails with while a rule names the set.
const ErrInUse = unix.Errno(nl.IPSET_ERR_BUSY)

// Conn reaches the sets of the namespace in which it is first used. The zero value is ready for use. Making what is
// there and removing what is not both succeed.
type Conn struct{ socket nfnetlink.Socket }

// Close may be called on a Conn that was never used.
func (c *Conn) Close() { c.socket.Close() }

func request(command int, data ...*nl.RtAttr) *nl.NetlinkRequest {
	protocol := nl.NewRtAttr(nl.IPSET_ATTR_PROTOCOL, []byte{nl.IPSET_PROTOCOL})
	return nfnetlink.Request(unix.NFNL_SUBSYS_IPSET, command, nl.GetIpsetFlags(command), unix.AF_INET, append(data, protocol)...)
}

func named(name string) *nl.RtAttr {
	return nl.NewRtAttr(nl.IPSET_ATTR_SETNAME, nl.ZeroTerminated(name))
}

// Dump returns the members of the wanted sets, sorted.
func (c *Conn) Dump(wanted func(name string) bool) (map[string][]netip.Prefix, error) {
	sets, err := netdev.Consistent(func() (map[string][]netip.Prefix, error) {
		sets := map[string][]netip.Prefix{}
		return sets, c.socket.Execute(request(nl.IPSET_CMD_LIST), func(_ uint8, reply nfnetlink.Attributes) {
			name := unix.ByteSliceToString(reply.Get(nl.IPSET_ATTR_SETNAME))
			if !wanted(name) {
				return
			}
			members := sets[name] // A large set comes in several messages.
			for _, entry := range reply.Get(nl.IPSET_ATTR_ADT).All {
				for _, address := range entry.Get(nl.IPSET_ATTR_IP).All {
					addr, _ := netip.AddrFromSlice(address)
					members = append(members, netip.PrefixFrom(addr, int(entry.Get(nl.IPSET_ATTR_CIDR).Number())))
				}
			}
			sets[name] = members
		})
	})
	if err != nil {
		return nil, fmt.Errorf("list ipsets: %w", err)
	}
	for _, members := range sets {
		slices.SortFunc(members, netip.Prefix.Compare)
	}
	return sets, nil
}

// Create makes an empty set of the default capacity.
func (c *Conn) Create(name string, family model.Family) error {
	protocol := byte(unix.NFPROTO_IPV4)
	if family == model.IPv6 {
		protocol = unix.NFPROTO_IPV6
	}
	err := c.socket.Execute(request(nl.IPSET_CMD_CREATE, named(name),
		nl.NewRtAttr(nl.IPSET_ATTR_TYPENAME, nl.ZeroTerminated("hash:net")),
		nl.NewRtAttr(nl.IPSET_ATTR_REVISION, []byte{0}),
		nl.NewRtAttr(nl.IPSET_ATTR_FAMILY, []byte{protocol}),
	), nil)
	if err != nil {
		return fmt.Errorf("create the ipset %s: %w", name, err)
	}
	return nil
}

// Destroy removes a set.
func (c *Conn) Destroy(name string) error {
	if err := c.socket.Execute(request(nl.IPSET_CMD_DESTROY, named(name)), nil); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("destroy the ipset %s: %w", name, err)
	}
	return nil
}

// Add puts members into a set. None may be a prefix of no length.
func (c *Conn) Add(name string, members []netip.Prefix) error {
	return c.edit(nl.IPSET_CMD_ADD, name, members)
}

// Delete takes members out of a set.
func (c *Conn) Delete(name string, members []netip.Prefix) error {
	return c.edit(nl.IPSET_CMD_DEL, name, members)
}

func (c *Conn) edit(command int, name string, members []netip.Prefix) error {
	for _, member := range members {
		kind := nl.IPSET_ATTR_IPADDR_IPV4
		if member.Addr().Is6() {
			kind = nl.IPSET_ATTR_IPADDR_IPV6
		}
		entry := nl.NewRtAttr(nl.IPSET_ATTR_DATA|unix.NLA_F_NESTED, nil)
		entry.AddRtAttr(nl.IPSET_ATTR_IP|unix.NLA_F_NESTED, nil).AddRtAttr(kind|unix.NLA_F_NET_BYTEORDER, member.Addr().AsSlice())
		entry.AddRtAttr(nl.IPSET_ATTR_CIDR, []byte{byte(member.Bits())})
		if err := c.socket.Execute(request(command, named(name), entry), nil); err != nil {
			return fmt.Errorf("change the member %s of the ipset %s: %w", member, name, err)
		}
	}
	return nil
}
