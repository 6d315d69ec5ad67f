package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
)

// A wire joins a route's devices with programs that do nothing but redirect. It is the least that any switch could
// cost.
type wire struct {
	undo []func() error
}

// lay builds the wire. Whether or not it fails, remove takes away what it has built.
func (w *wire) lay(r route) error {
	if err := errors.Join(removeLimits(r.client), removeLimits(r.server)); err != nil {
		return err
	}
	if r.client.node == r.server.node {
		if err := w.join(r.client.node, r.client.device, r.server.device); err != nil {
			return err
		}
	} else if err := errors.Join(
		w.join(r.client.node, r.client.device, r.nic),
		w.redirect(r.server.node, r.server.device, r.nic, false),
		w.redirect(r.server.node, r.nic, r.server.device, r.native),
	); err != nil {
		return err
	}
	// A wire neither routes nor translates, so the two ends must accept each other's packets as they are.
	if r.target != r.server.address {
		if err := w.addAddress(r.server, r.target); err != nil {
			return err
		}
	}
	return errors.Join(w.introduce(r.client, r.target, r.server), w.introduce(r.server, r.client.address, r.client))
}

// removeLimits takes OVS's policer and shaper off an end's device for good. They are part of what switching costs.
func removeLimits(at end) error {
	device, err := at.node.Link(at.device)
	if err != nil {
		return err
	}
	qdiscs, err := at.node.Netlink.QdiscList(device)
	for _, qdisc := range qdiscs {
		if qdisc.Type() == "ingress" || qdisc.Type() == "htb" {
			err = errors.Join(err, at.node.Netlink.QdiscDel(qdisc))
		}
	}
	return err
}

func (w *wire) remove() (err error) {
	for _, undo := range slices.Backward(w.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (w *wire) join(node *lab.Node, a, b string) error {
	return errors.Join(w.redirect(node, a, b, false), w.redirect(node, b, a, false))
}

// redirect uses the hook that the fast path uses on the node's datapath.
func (w *wire) redirect(node *lab.Node, from, to string, native bool) error {
	input, err := node.Link(from)
	if err != nil {
		return err
	}
	output, err := node.Link(to)
	if err != nil {
		return err
	}
	kind, attach := ebpf.SchedCLS, w.attachTC
	if node.Datapath == model.UserspaceDatapath || native {
		kind, attach = ebpf.XDP, w.attachXDP
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "wire", Type: kind, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R1, int32(output.Attrs().Index)),
		asm.Mov.Imm(asm.R2, 0),
		asm.FnRedirect.Call(),
		asm.Return(),
	}})
	if err != nil {
		return fmt.Errorf("load the wire's program: %w", err)
	}
	defer program.Close()
	if err := attach(node, input.Attrs().Index, program); err != nil {
		return fmt.Errorf("attach the wire to %s on %s: %w", from, node.Name, err)
	}
	return nil
}

func (w *wire) attachTC(node *lab.Node, ifindex int, program *ebpf.Program) error {
	clsact := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: ifindex, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
	if err := node.Netlink.QdiscAdd(clsact); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	w.undo = append(w.undo, func() error { return node.Netlink.QdiscDel(clsact) })
	return node.Netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: ifindex, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL},
		Fd:          program.FD(), Name: "wire", DirectAction: true,
	})
}

func (w *wire) attachXDP(node *lab.Node, ifindex int, program *ebpf.Program) error {
	mode := link.XDPDriverMode
	if node.Datapath == model.UserspaceDatapath {
		mode = link.XDPGenericMode
	}
	return node.Do(func() error {
		attached, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: ifindex, Flags: mode})
		if err == nil {
			w.undo = append(w.undo, attached.Close)
		}
		return err
	})
}

func (w *wire) addAddress(at end, address netip.Addr) error {
	device, err := at.Link(at.guestNIC)
	if err != nil {
		return err
	}
	alias := &netlink.Addr{IPNet: netlink.NewIPNet(address.AsSlice())}
	if err := at.Netlink.AddrAdd(device, alias); err != nil {
		return fmt.Errorf("add %s to %s: %w", address, at.Name, err)
	}
	w.undo = append(w.undo, func() error { return at.Netlink.AddrDel(device, alias) })
	return nil
}

// introduce makes one end send what is for address straight to the other's MAC.
func (w *wire) introduce(from end, address netip.Addr, to end) error {
	own, err := from.Link(from.guestNIC)
	if err != nil {
		return err
	}
	other, err := to.Link(to.guestNIC)
	if err != nil {
		return err
	}
	routes, err := from.Netlink.RouteGet(address.AsSlice())
	if errors.Is(err, unix.ENETUNREACH) {
		// The outside has no route to an address that it knows only as the router's.
		routes = []netlink.Route{{LinkIndex: own.Attrs().Index, Dst: netlink.NewIPNet(address.AsSlice()), Scope: netlink.SCOPE_LINK}}
		if err = from.Netlink.RouteAdd(&routes[0]); err == nil {
			w.undo = append(w.undo, func() error { return from.Netlink.RouteDel(&routes[0]) })
		}
	}
	if err != nil {
		return fmt.Errorf("find the route from %s to %s: %w", from.Name, address, err)
	}
	neighbour := &netlink.Neigh{
		LinkIndex: own.Attrs().Index, State: netlink.NUD_PERMANENT,
		IP: address.AsSlice(), HardwareAddr: other.Attrs().HardwareAddr,
	}
	if gateway := routes[0].Gw; gateway != nil {
		neighbour.IP = gateway
	}
	if err := from.Netlink.NeighSet(neighbour); err != nil {
		return fmt.Errorf("add neighbour %s to %s: %w", neighbour.IP, from.Name, err)
	}
	w.undo = append(w.undo, func() error { return from.Netlink.NeighDel(neighbour) })
	return nil
}
