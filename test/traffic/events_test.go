//go:build e2e

package traffic_test

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	networkLogPath = lab.StateDir + "/network.log"
	eventsConfig   = "[agent]\nextensions = qos,log\n[network_log]\nlocal_output_log_base = " + networkLogPath + "\n"
)

func TestEvents(t *testing.T) {
	c := newCloud(t, bystanderPorts, lab.Options{Config: eventsConfig})
	c.events()
	c.step("a flood is counted once", cloud.floodBeforeARestart)
}

// events needs bystanderPorts and eventsConfig.
func (c cloud) events() {
	c.step("drops are counted", cloud.countedDrops)
	c.step("a rate limit's drops are counted and shown", func(c cloud) {
		watch := c.Watch(c.Here.Host, "--port", "other", "--verdict", "dropped")
		c.overTheLimit(topology.QoSLimit{Kpps: 1, BurstKpackets: 1})
		watch.Await("the limit", func(e admin.Event) bool { return e.Reason == model.DropRateLimit && e.Packets > 0 })
		if c.Datapath == model.KernelDatapath {
			c.overTheLimit(topology.QoSLimit{Kbps: 100, BurstKbits: 100})
		}
	})
	for _, position := range []string{"off", "on"} {
		c.FastPath(position)
		c.Must(c.AwaitFastPath(c.Deadline(), position == "on"))
		opens := position == "on" && c.Datapath == model.KernelDatapath
		c.step("watched with the fast path "+position, func(c cloud) { c.watched(opens) })
		c.step("logged with the fast path "+position, func(c cloud) { c.logged(opens) })
	}
	c.step("a flood hides nothing else", cloud.floodOfDrops)
	c.step("nothing is left behind", func(c cloud) {
		c.Await(func() error {
			return labtest.Equal(regexp.MustCompile(`controller\(|meter=`).FindString(
				c.Exec("sh", "-c", `ovs-ofctl -O OpenFlow14 dump-flows "$0"; ovs-ofctl -O OpenFlow14 dump-meters "$0"`, lab.IntegrationBridge)), "")
		})
	})
}

func sourceOf(f *flow) netip.AddrPort { return netip.MustParseAddrPort(f.client.LocalAddr().String()) }

// used returns a new connection that has carried an answer. With opens, it has opened in the fast path of all its nodes.
func (c cloud) used(open func(network, server string) *flow, network, server string, opens bool) (f *flow) {
	c.Helper()
	c.Await(func() error {
		before := c.opened()
		f = open(network, server)
		c.Must(f.exchange(2))
		if opened := c.opened() - before; opens && opened != f.nodes {
			return fmt.Errorf("%s has opened on %d nodes", f.name, opened)
		}
		return nil
	})
	return f
}

func (c cloud) watched(opens bool) {
	here, there := c.Watch(c.Here.Host), c.Watch(c.Member("node2").Host)
	chosen := c.Watch(c.Here.Host, "--port", "near", "--address", "10.0.0.1", "--proto", "udp", "--verdict", "allowed")
	for _, connection := range []struct {
		open                    func(network, server string) *flow
		network, server         string
		at                      labtest.Watcher
		egressRule, ingressRule string
	}{
		{c.open, "tcp", "near", here, "clients-0", "servers-0"},
		{c.open6, "udp", "far", there, "clients-1", "servers-3"},
		{c.open, "tcp", "far", there, "clients-0", "servers-0"},
		{c.open, "udp", "near", here, "clients-0", "servers-1"},
	} {
		f := c.used(connection.open, connection.network, connection.server, opens)
		want := func(watch labtest.Watcher, port string, direction model.Direction, rule string) {
			is := func(e admin.Event) bool {
				return string(e.Port) == port && netip.AddrPortFrom(e.Source, e.SourcePort) == sourceOf(f)
			}
			e := watch.Await(f.name+" at "+port, is)
			c.Must(labtest.Equal(fmt.Sprintln(e.Verdict, e.Direction, e.Protocol, netip.AddrPortFrom(e.Destination, e.DestinationPort), e.Rule, e.Fast),
				fmt.Sprintln(admin.Allowed, direction, connection.network, f.server.LocalAddr(), rule, opens)))
			// A slow machine may have a SYN sent twice.
			if events := watch.Events(is); len(events) > 1 && connection.network == "udp" {
				c.Errorf("one connection is shown as %+v", events)
			}
		}
		want(here, "client", model.Egress, connection.egressRule)
		want(connection.at, connection.server, model.Ingress, connection.ingressRule)
	}

	client, near, w := identity4(c.VM("client")), identity4(c.VM("near")), c.wire("client", "near")
	for want, frame := range map[string][]byte{
		"near ingress no_rule udp 10.0.0.1":   c.udpFrame(client, near, c.FreshPort(), closedPort),
		"near ingress no_rule icmp 10.0.0.1":  c.icmpFrame(client, near, 8),
		"client egress spoofed udp 10.0.0.99": c.udpFrame(identity{client.mac, stranger}, near, c.FreshPort(), 7),
		"client egress spoofed arp 10.0.0.99": c.arpFrame(client.mac, identity{client.mac, stranger}, near),
		"client egress invalid tcp 10.0.0.1":  c.invalidFrame(client, near),
	} {
		w.send(frame)
		here.Await(want, func(e admin.Event) bool {
			return e.Verdict == admin.Dropped && fmt.Sprintln(e.Port, e.Direction, e.Reason, e.Protocol, e.Source) == want+"\n"
		})
	}
	undo := c.Edit(func(f *topology.File) { f.Port("other").AdminUp = new(false) })
	c.wire("other", "near").send(c.udpFrame(identity4(c.VM("other")), near, c.FreshPort(), 7))
	here.Await("an unbound port", func(e admin.Event) bool {
		return e.Port == "other" && e.Reason == model.DropUnbound && e.DestinationPort == 7
	})
	undo()

	isChosen := func(e admin.Event) bool {
		return e.Port == "near" && e.Protocol == "udp" && e.Source == client.ip && e.Verdict == admin.Allowed
	}
	chosen.Await("the connection that it has asked for", isChosen)
	if others := chosen.Events(func(e admin.Event) bool { return !isChosen(e) }); len(others) > 0 {
		c.Errorf("the filters have let %+v through", others)
	}
}

// records returns the lines of a node's network log that have all of some parts.
func (c cloud) records(node string, parts ...string) (lines []string) {
	c.Helper()
	for line := range strings.Lines(string(labtest.Value(os.ReadFile(c.Member(node).Path(networkLogPath)))(c))) {
		if labtest.Contains(line, parts...) == nil {
			lines = append(lines, line)
		}
	}
	return lines
}

func (c cloud) awaitRecord(node string, parts ...string) {
	c.Helper()
	c.AwaitThat(fmt.Sprintf("the log of %s has a record with %q", node, parts), func() error {
		return labtest.Equal(len(c.records(node, parts...)) > 0, true)
	})
}

func fromPort(port uint16) string { return fmt.Sprintf("src_port=%d,", port) }

func (c cloud) logged(opens bool) {
	undo := c.Edit(func(f *topology.File) {
		f.Logs = []topology.Log{
			{Name: "audit", SecurityGroup: "servers", Project: "acme"},
			{Name: "outbound", Port: "client", Event: "accept"},
		}
	})
	client, near, w := identity4(c.VM("client")), identity4(c.VM("near")), c.wire("client", "near")
	// Another group allows the first, and the client's drops are not asked for.
	unlogged, denied := c.FreshPort(), c.FreshPort()
	w.wantPassed(frames{"a datagram": c.udpFrame(client, near, unlogged, 7)})
	w.send(c.udpFrame(identity{client.mac, stranger}, near, unlogged, 7))
	w.send(c.udpFrame(client, near, denied, closedPort))
	c.awaitRecord("node1", "action=DROP project_id=acme log_resource_ids=['audit'] vm_port=near pkt=ethernet(", fromPort(denied))

	for server, node := range map[string]string{"near": "node1", "far": "node2"} {
		for _, network := range []string{"tcp", "udp"} {
			f := c.used(c.open, network, server, opens)
			packet := []string{fromPort(sourceOf(f).Port()), ", " + network + "(", "src='10.0.0.1',", fmt.Sprintf("pkt=ethernet(dst='%s'", c.VM(server).MAC)}
			c.awaitRecord("node1", append(packet, "action=ACCEPT project_id=None log_resource_ids=['outbound'] vm_port=client ")...)
			c.awaitRecord(node, append(packet, "action=ACCEPT project_id=acme log_resource_ids=['audit'] vm_port="+server+" ")...)
			if c.Status(c.Here).FastPath.Enabled && network == "udp" {
				c.wantFast(f)
			}
		}
	}
	c.Must(labtest.Contains(c.Exec(labtest.Binary(c), "trace", "--from", "client", "--to", "10.0.0.2", "--proto", "tcp", "--port", "5000"), "allowed by rule servers-0", "delivered"))

	undo()
	later := c.used(c.open, "tcp", "near", opens)
	if got := append(c.records("node1", fromPort(unlogged), "'audit'"), c.records("node1", fromPort(sourceOf(later).Port()))...); len(got) > 0 {
		c.Errorf("no log has asked for %q", got)
	}
	if got := c.records("node1", "action=DROP", "vm_port=client"); len(got) > 0 {
		c.Errorf("no log has asked for %q", got)
	}
}

// In floodOfDrops, "other" sends what its own firewall refuses, and what near's does.
func (c cloud) floodOfDrops() {
	defer c.Edit(func(f *topology.File) { f.Logs = []topology.Log{{Name: "all"}} })()
	watch, start, before := c.Watch(c.Here.Host), time.Now(), len(c.records("node1"))
	other, client, near := identity4(c.VM("other")), identity4(c.VM("client")), identity4(c.VM("near"))
	flooder, w := c.wire("other", "bare"), c.wire("client", "near")
	flood := [][]byte{c.udpFrame(identity{other.mac, stranger}, near, c.FreshPort(), 7), c.udpFrame(other, near, c.FreshPort(), closedPort)}
	stop := c.Background(func(ctx context.Context) {
		for i := 0; i < 1_000_000 && ctx.Err() == nil; i++ {
			flooder.send(flood[i%len(flood)])
			if i%10 == 0 {
				time.Sleep(2 * time.Millisecond)
			}
		}
	})
	for _, port := range []model.PortID{"other", "near"} {
		watch.Await("that events were left out", func(e admin.Event) bool { return e.Port == port && e.LeftOut > 0 })
	}
	for range 5 {
		refused := c.FreshPort()
		w.send(c.udpFrame(identity{client.mac, stranger}, near, refused, 7))
		allowed := sourceOf(c.used(c.open, "tcp", "near", false)).Port()
		for port, source := range map[model.PortID]uint16{"client": refused, "near": allowed} {
			watch.Await("another port's event", func(e admin.Event) bool { return e.Port == port && e.SourcePort == source })
			c.awaitRecord("node1", fmt.Sprintf(" vm_port=%s ", port), fromPort(source))
		}
	}
	// The loop has to answer too.
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })()
	stop()
	written := len(c.records("node1")) - before
	if most := int(time.Since(start).Seconds()*model.MinLogRate) + 2*model.MinLogBurst; written > most {
		c.Errorf("the log has grown by %d records, and the limits allow %d", written, most)
	}
	if log := cmp.Or(c.Status(c.Here).NetworkLog, &admin.NetworkLog{}); log.Ports < 3 || log.LeftOut == 0 || log.Written < uint64(written) || log.Error != "" {
		c.Errorf("status says %+v", log)
	}
}

// floodBeforeARestart leaves counts in the meters, which outlive the agent.
func (c cloud) floodBeforeARestart() {
	defer c.Edit(func(f *topology.File) { f.Logs = []topology.Log{{Name: "all"}} })()
	watch, flooder := c.Watch(c.Here.Host), c.wire("other", "bare")
	sendUntil := func(frames int, port uint16, seen func(admin.Event) bool) {
		frame := c.udpFrame(identity{c.VM("other").MAC, stranger}, identity4(c.VM("near")), port, 7)
		c.Await(func() error {
			for range frames {
				flooder.send(frame)
			}
			return labtest.Equal(len(watch.Events(seen)) > 0, true)
		})
	}
	sendUntil(50, c.FreshPort(), func(e admin.Event) bool { return e.LeftOut > 0 })
	// A slow OVS takes long to work the flood off, and has done so when it reports a later frame.
	last := c.FreshPort()
	sendUntil(1, last, func(e admin.Event) bool { return e.SourcePort == last })
	c.Must(c.Here.L2.Stop(c.Deadline()))
	c.Must(c.Here.L2.Start(c.Deadline()))
	c.Must(c.Sync(c.Deadline()))
	// The counters are read before a watcher joins.
	c.Watch(c.Here.Host)
	if log := c.Status(c.Here).NetworkLog; log.LeftOut != 0 {
		c.Errorf("the next agent counts the same flood again: %+v", log)
	}
}
