//go:build e2e

// Package lab_test checks the lab itself, and the two commands that are built on it.
package lab_test

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

func deadline(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func TestVMsOfEachKindTalkOverATunnel(t *testing.T) {
	t.Run("plain", func(t *testing.T) { talkOverATunnel(t, lab.Underlay{}, "10.91.0.%d", false) })
	t.Run("hybrid over tagged IPv6", func(t *testing.T) {
		talkOverATunnel(t, lab.Underlay{InternalPort: true, VLAN: 91}, "fd00:91::%d", true)
	})
}

func talkOverATunnel(t *testing.T, underlay lab.Underlay, tunnelAddress string, hybrid bool) {
	ctx, l := deadline(t, time.Minute), labtest.New(t)
	l.Underlay = underlay
	var vms []*lab.VM
	for i, nic := range []lab.NIC{lab.Veth, lab.Tap} {
		node, err := l.AddNode(ctx, fmt.Sprint("node", i+1), netip.MustParseAddr(fmt.Sprintf(tunnelAddress, i+1)))
		labtest.Must(t, err)
		vm, err := node.Plug(ctx, lab.VMSpec{
			Port: "vm", MAC: model.MAC{0xfa, 5: byte(i + 1)}, NIC: nic, Hybrid: hybrid, MTU: 1400,
			Addresses: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.1.0.%d/24", i+1))},
		})
		labtest.Must(t, err)
		vms = append(vms, vm)
	}
	for i, vm := range vms {
		_, err := vm.Node.Run(ctx, "ovs-vsctl", "add-port", lab.IntegrationBridge, "vx", "--",
			"set", "Interface", "vx", "type=vxlan", "options:remote_ip="+vms[1-i].Node.LocalIP.String())
		labtest.Must(t, err)
		labtest.Must(t, vm.Node.RestartOVSDB(ctx))
		labtest.Must(t, vm.Node.RestartVSwitchd(ctx))
		_, err = vm.Node.Run(ctx, "ovs-ofctl", "add-flow", lab.IntegrationBridge, "actions=normal")
		labtest.Must(t, err)
	}
	transfer(ctx, t, vms[0].Namespace, vms[1].Namespace, vms[1].IPv4())
	transfer(ctx, t, vms[1].Namespace, vms[0].Namespace, vms[0].IPv4())
	for _, vm := range vms {
		labtest.Must(t, vm.Unplug(ctx))
		for _, device := range []string{vm.Device, vm.SwitchPort(), vm.LinuxBridge()} {
			if _, err := vm.Node.Link(device); err == nil {
				t.Errorf("%s is still on %s after Unplug", device, vm.Node.Name)
			}
		}
	}
}

func TestANodeCanBeCutOff(t *testing.T) {
	ctx, l := deadline(t, time.Minute), labtest.New(t)
	a, err := l.AddNode(ctx, "a", netip.Addr{})
	labtest.Must(t, err)
	b, err := l.AddNode(ctx, "b", netip.Addr{})
	labtest.Must(t, err)
	listener, err := b.Listen("tcp", ":5001")
	labtest.Must(t, err)
	defer listener.Close()
	reach := func(address netip.Addr, limit time.Duration) error {
		conn, err := a.Dial(deadline(t, limit), "tcp", netip.AddrPortFrom(address, 5001).String())
		if err != nil {
			return err
		}
		return conn.Close()
	}
	labtest.Must(t, reach(b.LocalIP, time.Minute))
	labtest.Must(t, b.CutOff(lab.UnderlayNIC))
	labtest.Must(t, reach(b.ManagementIP, time.Minute))
	labtest.Must(t, b.CutOff())
	for _, address := range []netip.Addr{b.LocalIP, b.ManagementIP} {
		if reach(address, time.Second/2) == nil {
			t.Errorf("%s answers on a node that is cut off", address)
		}
	}
	labtest.Must(t, b.Reconnect())
	labtest.Must(t, reach(b.LocalIP, time.Minute))
	labtest.Must(t, reach(b.ManagementIP, time.Minute))
}

func TestHostsShareOnlyTheManagementNetwork(t *testing.T) {
	ctx, l := deadline(t, time.Minute), labtest.New(t)
	a, err := l.AddHost("a")
	labtest.Must(t, err)
	b, err := l.AddHost("b")
	labtest.Must(t, err)
	transfer(ctx, t, a.Namespace, b.Namespace, b.ManagementIP)

	labtest.Must(t, a.WriteFile("/run/lab/note", "private\n"))
	output, err := a.Run(ctx, "sh", "-c", "uname -n; cat /run/lab/note /proc/1/comm; ls -d /sys/class/net/mgmt")
	labtest.Must(t, err)
	if want := "a\nprivate\ncat\n/sys/class/net/mgmt\n"; output != want {
		t.Errorf("host a sees %q, want %q", output, want)
	}
	if _, err := b.Run(ctx, "cat", "/run/lab/note"); err == nil {
		t.Error("host b can read a file in host a's /run")
	}
}

func transfer(ctx context.Context, t *testing.T, from, to *lab.Namespace, address netip.Addr) {
	t.Helper()
	listener, err := to.Listen("tcp", ":5000")
	labtest.Must(t, err)
	defer listener.Close()
	client, err := from.Dial(ctx, "tcp", netip.AddrPortFrom(address, 5000).String())
	labtest.Must(t, err)
	server, err := listener.Accept()
	labtest.Must(t, err)
	defer server.Close()
	sent := strings.Repeat("0123456789", 100_000)
	go func() {
		defer client.Close()
		_, _ = io.WriteString(client, sent) // The reader notices a failure.
	}()
	limit, _ := ctx.Deadline()
	labtest.Must(t, server.SetDeadline(limit))
	received, err := io.ReadAll(server)
	labtest.Must(t, err)
	if string(received) != sent {
		t.Errorf("%s received %d bytes that differ from the %d sent", to.Name, len(received), len(sent))
	}
}
