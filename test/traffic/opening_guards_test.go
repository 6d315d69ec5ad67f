//go:build e2e && guest && soak

package traffic_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/bpf"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestSoakOpeningGuards(t *testing.T) {
	c := newOpeningCloud(t)
	c.openingStep("ports are reused when the path has no lease", cloud.reusedOnALapsedPath)
	c.openingStep("UDP does not open backwards", cloud.admittedByOVS)
	c.openingStep("a flow that is added by hand bites", cloud.foreignFlow)
	c.openingStep("other marks are no hints", cloud.foreignMarks)
	c.openingStep("packet sequences meet the same fate", func(c cloud) { c.sameFates(*openingSeed) })
	c.openingStep("a SYN flood stops nobody else", cloud.synFlood)
	// Nothing opens afterwards.
	c.openingStep("the self-check finds an error in the maps", cloud.plantedError)
}

var pairAddresses = regexp.MustCompile(`\]\n +address_pairs: \[\{address: (.*)\}\]`)

// Only fixed addresses open behind the hybrid firewall, so here they stand in for the address pairs.
func TestSoakOpeningGuardsBehindTheHybridFirewall(t *testing.T) {
	c := newOpeningCloudOf(t, pairAddresses.ReplaceAllString(cloudTopology, ", $1]"), model.HybridFirewall)
	for _, name := range append([]string{"client"}, servers...) {
		vm := c.VM(name)
		c.Command(vm.Namespace, "ip", "address", "flush", "to", c.pairAddress(vm).String())
	}
	c.openingStep("ports are reused when the path has no lease", cloud.reusedOnALapsedPath)
	c.openingStep("UDP does not open backwards", cloud.admittedByOVS)
	c.openingStep("packet sequences meet the same fate", func(c cloud) { c.sameFates(*openingSeed) })
}

// amidBarriers keeps the blue network's paths leased during action, whatever becomes of the servers' rules. It holds
// the port that barrier needs.
func (c cloud) amidBarriers(action func()) {
	c.Helper()
	for _, server := range servers {
		f := c.connect("udp", c.endpoint("client", c.FreshPort()), c.endpoint(server, 7))
		defer f.server.Close()
		defer c.Background(func(ctx context.Context) {
			for pace := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-pace {
				if err := f.exchange(1); err != nil {
					c.Error(err)
					return
				}
			}
		})()
	}
	action()
}

// lengthenTimeouts has no entry end during a step. Under emulation, a connection may rest for minutes while an agent starts.
func (c cloud) lengthenTimeouts() {
	for name := range strings.FieldsSeq(`udp_timeout udp_timeout_stream tcp_timeout_syn_sent tcp_timeout_syn_recv tcp_timeout_fin_wait
		tcp_timeout_close_wait tcp_timeout_last_ack tcp_timeout_time_wait tcp_timeout_close`) {
		for _, member := range c.Members {
			setting := "net/netfilter/nf_conntrack_" + name
			var before string
			c.Must(member.Do(func() (err error) {
				before, err = sysctl.Get(setting)
				return err
			}))
			c.Must(member.Sysctl(setting, "600"))
			c.Cleanup(func() { c.Must(member.Sysctl(setting, before)) })
		}
	}
}

// The second SYN takes OVS, so its connection is conntrack's, and has to outlive the first one's entry.
func (c cloud) reusedOnALapsedPath() {
	const closedTimeout = 10 * time.Second
	for _, server := range servers {
		var port uint16
		r := c.routesTo(server)[0]
		c.whenOpened(r, func() {
			port = c.FreshPort()
			first := c.connect("tcp", c.endpoint("client", port), c.endpoint(server, port))
			c.Must(errors.Join(first.client.(*net.TCPConn).SetLinger(0), first.client.Close()))
		})
		time.Sleep(model.DefaultLease + time.Second)
		second := c.connect("tcp", c.endpoint("client", port), c.endpoint(server, port))
		time.Sleep(closedTimeout)
		c.Must(second.exchange(3))
	}
}

// allowBackwards lets the servers open connections to the client.
func (c cloud) allowBackwards() {
	c.Edit(func(f *topology.File) {
		f.SecurityGroup("barrier").Rules = append(f.SecurityGroup("barrier").Rules, f.SecurityGroup("clients").Rules...)
		f.Port("client").SecurityGroups = append(f.Port("client").SecurityGroups, "red-servers")
	})
}

// The servers' answers would be allowed as first datagrams, and the client's would then be replies.
func (c cloud) admittedByOVS() {
	c.allowBackwards()
	c.lengthenTimeouts()
	lapse := disturbance{"a lapse of the leases", func(cloud) func() {
		time.Sleep(model.DefaultLease + time.Second)
		return func() {}
	}}
	var flows []*flow
	for _, d := range []disturbance{lapse, switchedTo("off"), switchedTo("detach"), agentKilled} {
		end, known := d.begin(c), len(flows)
		time.Sleep(time.Second)
		for _, server := range servers {
			f := c.open("udp", server)
			f.name += " during " + d.name
			c.Must(f.carry(f.client, f.server))
			flows = append(flows, f)
		}
		end()
		for i, server := range servers {
			c.openedFlow(c.routesTo(server)[1])
			f := flows[known+i]
			c.Must(f.carry(f.server, f.client))
		}
		for _, f := range flows {
			c.Must(f.exchange(2))
		}
	}
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	c.wantCutOff(flows...)
}

func (c cloud) foreignFlow() {
	const limit = 2 * time.Second
	node := c.Members[0]
	c.amidBarriers(func() {
		var flows []*flow
		for _, r := range c.routesTo(servers...) {
			flows = append(flows, c.openedFlow(r))
		}
		// Only the barriers' packets are left to pass, and to renew the paths.
		c.Command(node.Namespace, "sh", "-ec", `for type in tcp udp tcp6 udp6; do
			echo "cookie=0x77,priority=60000,$type,tp_src=0x1000/0xf000,tp_dst=0x1000/0xf000,actions=drop"
		done | ovs-ofctl -O OpenFlow14 add-flows br-int -`)
		time.Sleep(limit)
		flows = append(flows, c.open("udp", "near"), c.open("udp", "far"))
		for _, f := range flows {
			_, err := f.send(f.client)
			c.Must(err)
		}
		time.Sleep(time.Second)
		for _, f := range flows {
			if c.pending(f.server) != nil {
				c.Errorf("%s passes the flow", f.name)
			}
		}
	})
	c.Await(func() error { return labtest.Contains(c.Status(node).FastPath.Opening.Reason, "br-int has flows") })
	c.Command(node.Namespace, "ovs-ofctl", "-O", "OpenFlow14", "del-flows", lab.IntegrationBridge, "cookie=0x77/-1")
	c.openedFlow(c.routesTo("far")[0])
}

var hintedReply = regexp.MustCompile(`pkt_mark=(0x[0-9a-f]*[159d])\b`)

// A host's firewall marks the tunnel's packets, and the mark survives their decapsulation. Even the right one is no hint.
func (c cloud) foreignMarks() {
	c.Edit(func(f *topology.File) { f.Port("far").SecurityGroups = append(f.Port("far").SecurityGroups, "clients") })
	node, w := c.Members[0], c.wire("far", "client")
	found := hintedReply.FindStringSubmatch(c.Command(node.Namespace, "ovs-ofctl", "-O", "OpenFlow14", "dump-flows", lab.IntegrationBridge, "table=0"))
	if found == nil {
		c.Fatal("no flow reads the hint for a reply")
	}
	reply := labtest.Value(strconv.ParseUint(found[1], 0, 32))(c)
	for _, mark := range []uint64{reply, reply ^ 1<<20, reply | 0x4000, 1<<32 - 1, 2, 1} {
		// The length spares the barriers.
		rule := strings.Fields(fmt.Sprintf("PREROUTING -t mangle -p udp --dport %d -m length --length 160:400 -j MARK --set-mark %#x", model.DefaultVXLANPort, mark))
		c.Command(node.Namespace, append([]string{"iptables", "-A"}, rule...)...)
		udp := &layers.UDP{SrcPort: answeringPort, DstPort: layers.UDPPort(c.FreshPort())}
		frame := c.ipFrame(identity4(w.from), identity4(w.to), layers.IPProtocolUDP, udp, padding(200))
		w.wantDropped(frames{fmt.Sprintf("a datagram with the mark %#x", mark): frame})
		if mark != reply {
			c.Await(func() error {
				w.send(frame)
				return labtest.Contains(c.Command(node.Namespace, "ovs-appctl", "dpctl/dump-flows"), fmt.Sprintf("skb_mark(%#x)", mark))
			})
		}
		c.Command(node.Namespace, append([]string{"iptables", "-D"}, rule...)...)
	}
}

func (c cloud) plantedError() {
	const shut = 6000
	node, w := c.Members[0], c.wire("client", "near")
	services := labtest.Value(ebpf.LoadPinnedMap(filepath.Join(node.Path(model.DefaultPinPath), bpf.ShuntMapServices), nil))(c)
	defer services.Close()
	policies := map[uint32]bool{}
	var key bpf.ShuntServiceKey
	for entries := services.Iterate(); entries.Next(&key, new(bpf.ShuntService)); {
		policies[key.Policy] = true
	}
	for policy := range policies {
		key = bpf.ShuntServiceKey{PrefixLength: 80, Policy: policy, Protocol: uint16(model.UDP), Port: [2]uint8{shut >> 8, shut & 0xff}}
		c.Must(services.Put(key, bpf.ShuntService{Policy: policy, Sets: [15]uint32{uint32(bpf.ShuntSetSET_EVERYONE)}}))
	}
	if before := c.Status(node).FastPath.Opening; before.Disagreements != 0 {
		c.Fatalf("the self-check has objected to sound maps: %+v", before)
	}
	from, to := identity{w.from.MAC, c.pairAddress(w.from)}, identity{w.to.MAC, c.pairAddress(w.to)}
	var sent []byte
	c.amidBarriers(func() {
		c.Await(func() error {
			sent = c.udpFrame(from, to, c.FreshPort(), shut)
			w.send(sent)
			time.Sleep(time.Second / 2)
			return labtest.Contains(c.Status(node).FastPath.Opening.Reason, "self-check", "near")
		})
	})
	time.Sleep(time.Second)
	w.wantDropped(frames{"the last datagram": sent, "a new one": c.udpFrame(from, to, c.FreshPort(), shut)})
	c.Must(labtest.Equal(c.Status(node).FastPath.Opening.Disagreements, 1))
}

// synFlood shrinks conntrack's table, which is the whole guest's, and offers it several times as many connections.
func (c cloud) synFlood() {
	const setting, room = "net/netfilter/nf_conntrack_max", 3000
	for _, member := range c.Members {
		c.Command(member.Namespace, "ovs-appctl", "dpctl/flush-conntrack")
	}
	before := labtest.Value(sysctl.Get(setting))(c)
	labtest.Value(sysctl.Set(setting, strconv.Itoa(room)))(c)
	defer func() { labtest.Value(sysctl.Set(setting, before))(c) }()
	r := c.routesTo("red-near")[0]
	lasting, w := c.openedFlow(r), c.wire("red-client", "red-near")
	from, to := identity{r.client.MAC, c.pairAddress(r.client)}, identity{r.server.MAC, c.pairAddress(r.server)}
	c.amidCrowd(*openingSeed, c.routesTo(servers...), func(crowd *crowd) {
		crowd.awaitOpening()
		for i := range 3 * room {
			w.send(c.ipFrame(from, to, layers.IPProtocolTCP, &layers.TCP{SrcPort: layers.TCPPort(10000 + i), DstPort: 5999, SYN: true, Window: 1000}))
			if i%20 == 0 {
				c.Must(lasting.exchange(1))
			}
		}
	})
	c.Must(lasting.exchange(3))
	if status := c.Status(c.Members[0]).FastPath.Opening; status.TableFull == 0 {
		c.Errorf("the flood has met no limit: %+v", status)
	}
}
