package iptables

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/nfnetlink"
)

// NativeTable names a table of nftables that iptables has not made, or returns "".
func NativeTable(ns *netns.Namespace) (found string, err error) {
	var socket nfnetlink.Socket
	defer socket.Close()
	err = ns.Do(func() (err error) {
		found, err = netdev.Consistent(func() (found string, err error) {
			request := nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETTABLE, unix.NLM_F_DUMP, unix.AF_UNSPEC)
			err = socket.Execute(request, func(family uint8, table nfnetlink.Attributes) {
				name := unix.ByteSliceToString(table.Get(unix.NFTA_TABLE_NAME))
				if (family != unix.NFPROTO_IPV4 && family != unix.NFPROTO_IPV6) ||
					!slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, name) {
					found = cmp.Or(found, "nftables table "+name)
				}
			})
			return found, err
		})
		return err
	})
	// The first two mean that the kernel has no nftables.
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) || err == nil {
		return found, nil
	}
	return "", fmt.Errorf("list nftables tables: %w", err)
}

// Generation returns a number that every change to the current namespace's nftables raises, or zero.
func Generation() (generation uint32) {
	var socket nfnetlink.Socket
	defer socket.Close()
	request := nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC)
	err := socket.Execute(request, func(_ uint8, reply nfnetlink.Attributes) { generation = reply.Get(unix.NFTA_GEN_ID).Number() })
	if err != nil {
		return 0
	}
	return generation
}
