package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

const (
	httpPort = 80
	sshPort  = 22
	// A connection that is not made within blockedAfter counts as blocked. It covers one repeated SYN.
	blockedAfter = 1500 * time.Millisecond
	// allowedWithin covers packets that are lost while neighbours are still being resolved.
	allowedWithin = 30 * time.Second
)

func (d demo) showSecurityGroup(ctx context.Context) error {
	d.heading("Security groups: that of web allows TCP port 80, but not 22")
	client, web := d.VM("client").Namespace, d.VM("web")
	http, ssh := netip.AddrPortFrom(web.IPv4(), httpPort), netip.AddrPortFrom(web.IPv4(), sshPort)

	if _, err := connect(ctx, client, web.Namespace, http, allowedWithin); err != nil {
		return err
	}
	d.item("client -> %-15s  allowed", http)

	watch, err := web.Node.Watch(ctx, d.binary, "--port", "web", "--proto", "tcp", "--verdict", "dropped", "--count", "1")
	if err != nil {
		return err
	}
	var failure net.Error
	switch _, err := connect(ctx, client, web.Namespace, ssh, blockedAfter); {
	case err == nil:
		return fmt.Errorf("a connection to %s was made although no rule allows it", ssh)
	case ctx.Err() != nil || !errors.As(err, &failure) || !failure.Timeout():
		return err
	}
	if status, err := watch.Wait(ctx); status != 0 || err != nil {
		return cmp.Or(err, watch.Exited())
	}
	d.item(`client -> %-15s  blocked, and "shunt watch" on %s says why:`, ssh, web.Node.Name)
	d.item("  %s", lab.Watched(watch)[0])

	group := d.Topology.SecurityGroup("web")
	group.Rules = append(group.Rules, topology.Rule{
		Direction: model.Ingress, Protocol: topology.TCP, Ports: topology.PortRange{Min: sshPort, Max: sshPort},
		RemoteGroup: "client",
	})
	if err := d.Apply(ctx, d.Topology); err != nil {
		return err
	}
	if _, err := connect(ctx, client, web.Namespace, ssh, allowedWithin); err != nil {
		return err
	}
	d.item("client -> %-15s  allowed, after a rule for it was added", ssh)
	return nil
}

func (d demo) showRouter(ctx context.Context) error {
	d.heading("Router: web has the floating IP " + d.floatingIP().String())
	floating := netip.AddrPortFrom(d.floatingIP(), httpPort)
	if _, err := connect(ctx, d.Outside, d.VM("web").Namespace, floating, allowedWithin); err != nil {
		return err
	}
	d.item("outside -> %-15s  reaches web", floating)

	outside := netip.AddrPortFrom(lab.OutsideAddress.Addr(), httpPort)
	for _, name := range []string{"web", "client"} {
		source, err := connect(ctx, d.VM(name).Namespace, d.Outside, outside, allowedWithin)
		if err != nil {
			return err
		}
		d.item("%-7s -> %-15s  arrives from %s", name, outside, source)
	}
	return nil
}

// connect makes a TCP connection to target, which must lead to server. It returns the source that server saw.
func connect(ctx context.Context, client, server *lab.Namespace, target netip.AddrPort, limit time.Duration) (netip.Addr, error) {
	listener, err := server.Listen("tcp4", fmt.Sprintf(":%d", target.Port()))
	if err != nil {
		return netip.Addr{}, err
	}
	defer listener.Close()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	dialled, err := client.Dial(ctx, "tcp4", target.String())
	if err != nil {
		return netip.Addr{}, fmt.Errorf("connect from %s: %w", client.Name, err)
	}
	defer dialled.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	accepted, err := listener.Accept()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("the connection to %s did not arrive at %s: %w", target, server.Name, err)
	}
	defer accepted.Close()
	return accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(), nil
}
