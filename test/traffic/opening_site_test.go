//go:build e2e && guest

package traffic_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	greenNetwork = "networks:\n  - {name: green, type: vlan, physical_network: external, vlan: 30}\n"
	greenPorts   = `
  - {<<: *client, name: green-client, network: green}
  - {<<: *far, name: green-far, network: green}
`
	// answeringPort is where every server answers questions.
	answeringPort = 5000
	// shortAnswer has room for a server's name.
	shortAnswer = 16
)

// newOpeningCloud has the same addresses on two VXLAN networks and a VLAN. Its servers answer questions.
func newOpeningCloud(t *testing.T) cloud {
	t.Helper()
	return newOpeningCloudOf(t, cloudTopology, model.OVSFirewall)
}

// newOpeningCloudOf is the same for a variant of cloudTopology, or another firewall.
func newOpeningCloudOf(t *testing.T, base string, firewall model.Firewall) cloud {
	t.Helper()
	text := strings.Replace(base, "networks:\n", greenNetwork, 1) + redPorts + greenPorts
	c := deployCloud(t, text, lab.Options{Firewall: firewall, Config: "[ovs]\novsdb_timeout = 60"})
	for _, server := range []string{"near", "far", "red-near", "red-far", "green-far"} {
		c.answerAt(c.VM(server))
	}
	return c
}

// openingStep is a step that shows the agents' view if it fails.
func (c cloud) openingStep(name string, run func(cloud)) {
	c.step(name, func(c cloud) {
		defer func() {
			for _, member := range c.Members {
				if c.Failed() && member.L2.Process != nil {
					status, err := member.SwitchStatus(c.Deadline())
					c.Logf("%s has %+v (%v)", member.Name, status.FastPath, err)
				}
			}
		}()
		run(c)
	})
}

// A question asks a server for its name, padded to a size, after a delay.
type question struct{ Size, DelayMillis uint16 }

func (q question) answerOf(server *lab.VM) []byte {
	return fmt.Appendf(nil, "%-*s", int(q.Size), server.Port)
}

func (q question) wait() { time.Sleep(time.Duration(q.DelayMillis) * time.Millisecond) }

func (c cloud) answerAt(server *lab.VM) {
	c.Helper()
	address := fmt.Sprint(":", answeringPort)
	listener, err := server.Listen("tcp", address)
	c.Must(err)
	c.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				for q := (question{}); binary.Read(conn, binary.BigEndian, &q) == nil; {
					q.wait()
					_, _ = conn.Write(q.answerOf(server)) // The client misses the answer.
				}
			}()
		}
	}()
	for _, own := range server.Addresses {
		socket, err := server.ListenPacket("udp", netip.AddrPortFrom(own.Addr(), answeringPort).String())
		c.Must(err)
		c.Cleanup(func() { socket.Close() })
		go func() {
			for buffer := make([]byte, binary.Size(question{})); ; {
				var q question
				_, client, err := socket.ReadFrom(buffer)
				if err != nil || binary.Read(bytes.NewReader(buffer), binary.BigEndian, &q) != nil {
					return
				}
				go func() {
					q.wait()
					_, _ = socket.WriteTo(q.answerOf(server), client)
				}()
			}
		}()
	}
}

// A route is a way to ask a server.
type route struct {
	network        string
	client, server *lab.VM
	to             netip.AddrPort
}

func (r route) String() string {
	return fmt.Sprintf("%s from %s to %s at %s", r.network, r.client.Port, r.server.Port, r.to)
}

func (r route) nodes() uint64 {
	if r.client.Node == r.server.Node {
		return 1
	}
	return 2
}

// routesTo returns TCP and UDP over IPv4 and IPv6, to each server from the client on its network.
func (c cloud) routesTo(servers ...string) (routes []route) {
	for _, name := range servers {
		client, server := c.VM(name[:strings.Index(name, "-")+1]+"client"), c.VM(name)
		for _, ip := range []netip.Addr{server.IPv4(), server.IPv6()} {
			for _, network := range []string{"tcp", "udp"} {
				routes = append(routes, route{network, client, server, netip.AddrPortFrom(ip, answeringPort)})
			}
		}
	}
	return routes
}

func (r route) dial() (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), arrivalLimit)
	defer cancel()
	return r.client.DialWith(ctx, &net.Dialer{KeepAlive: -1}, r.network, r.to.String())
}

// askOn sends a question once, so over UDP it fails if a packet is lost.
func (r route) askOn(conn net.Conn, q question) error {
	if err := errors.Join(conn.SetDeadline(time.Now().Add(arrivalLimit)), binary.Write(conn, binary.BigEndian, q)); err != nil {
		return err
	}
	answer := make([]byte, q.Size)
	if _, err := io.ReadFull(conn, answer); err != nil {
		return fmt.Errorf("%s, %+v: %w", r, q, err)
	}
	if !bytes.Equal(answer, q.answerOf(r.server)) {
		return fmt.Errorf("%s: the answer is %.20q", r, answer)
	}
	return nil
}

// ask uses a new connection.
func (r route) ask(q question) error {
	conn, err := r.dial()
	if err != nil {
		return fmt.Errorf("%s: %w", r, err)
	}
	defer conn.Close()
	return r.askOn(conn, q)
}

// whenOpened repeats open, which makes one connection, until that has opened in the fast path of every node on its way.
// It takes a path's lease, so some may not.
func (c cloud) whenOpened(r route, open func()) {
	c.Helper()
	ctx, cancel := context.WithTimeout(c.Context(), labtest.Patience/3)
	defer cancel()
	c.Must(lab.Await(ctx, func() error {
		c.Must(r.ask(question{Size: shortAnswer}))
		before := c.opened()
		open()
		if opened := c.opened() - before; opened != r.nodes() {
			return fmt.Errorf("%s has opened on %d nodes of %d", r, opened, r.nodes())
		}
		return nil
	}))
}

// openedFlow returns a connection that has opened in the fast path. Only its client has sent.
func (c cloud) openedFlow(r route) (f *flow) {
	c.Helper()
	from := r.client.IPv4()
	if r.to.Addr().Is6() {
		from = r.client.IPv6()
	}
	c.whenOpened(r, func() {
		port := c.FreshPort()
		f = c.connect(r.network, endpoint{r.client, netip.AddrPortFrom(from, port)}, endpoint{r.server, netip.AddrPortFrom(r.to.Addr(), port)})
		f.name = r.String()
		c.Must(f.carry(f.client, f.server))
	})
	return f
}

// wantCutOff checks that nothing passes in either direction. The flows are of the blue network.
func (c cloud) wantCutOff(flows ...*flow) {
	c.Helper()
	for range 3 {
		for _, f := range flows {
			for _, end := range []net.Conn{f.client, f.server} {
				_, err := f.send(end)
				c.Must(err)
			}
		}
		for _, server := range servers {
			c.barrier(c.VM("client"), c.VM(server))
		}
	}
	for _, f := range flows {
		if atClient, atServer := c.pending(f.client), c.pending(f.server); atClient != nil || atServer != nil {
			c.Errorf("%s goes on: the client has got %d bytes, and the server %d", f.name, len(atClient), len(atServer))
		}
	}
}
