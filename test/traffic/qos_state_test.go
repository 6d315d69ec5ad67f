//go:build e2e && !guest

package traffic_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
)

// stockQoS makes what the stock agent leaves for allLimits, and for a port that was deleted while it was down.
const stockQoS = `
	set Interface tapvm ingress_policing_rate=3000 ingress_policing_burst=2400
	-- set Port tapvm qos=@limit other_config:vm_egress=77
	-- --id=@limit create QoS type=linux-htb external_ids:id=tapvm external_ids:_type=bandwidth_limit
		other_config:max-rate=34359738367 queues:0=@queue
	-- --id=@queue create Queue external_ids:port=tapvm external_ids:type=bandwidth_limit external_ids:queue-num=0
		other_config:max-rate=2000000 other_config:burst=100000
	-- set Port %[1]s qos=@minimum
	-- --id=@minimum create QoS type=linux-htb external_ids:id=c0ffee external_ids:_type=minimum_bandwidth
		other_config:max-rate=34359738367 queues:%[2]s=@share
	-- --id=@share create Queue external_ids:port=gold external_ids:type=minimum_bandwidth external_ids:queue-num=%[2]s
		other_config:min-rate=1000000 other_config:max-rate=34359738367`

const staleQoS = `
	create QoS type=linux-htb external_ids:id=tapgone external_ids:_type=bandwidth_limit queues:0=@queue
	-- --id=@queue create Queue external_ids:port=tapgone external_ids:type=bandwidth_limit external_ids:queue-num=0`

var allLimits = policies{
	"vm":   "{egress: {kbps: 3000, kpps: 5}, ingress: {kbps: 2000, burst_kbits: 100}, dscp: 8}",
	"gold": "min_kbps: 1000",
}

// qosState returns all that node1's switch holds for QoS, as sorted lines. The rows' UUIDs are part of it.
func (c cloud) qosState() []string {
	c.Helper()
	text := c.vsctl1(`--format=csv --no-headings list QoS -- list Queue -- --columns=name,qos find Port qos!=[]
		-- --columns=name,ingress_policing_rate,ingress_policing_burst find Interface ingress_policing_rate!=0`)
	meters := strings.Split(strings.Join(strings.Fields(c.ofctl1("dump-meters")), " "), " meter=")[1:]
	lines := slices.DeleteFunc(append(strings.Split(text, "\n"), meters...), func(line string) bool { return line == "" })
	slices.Sort(lines)
	return lines
}

func (c cloud) ofctl1(command string, arguments ...string) string {
	c.Helper()
	return c.Command(c.Member("node1").Namespace, append([]string{"ovs-ofctl", "-O", "OpenFlow13", command, lab.IntegrationBridge}, arguments...)...)
}

func (c cloud) wantQoSState(want []string) {
	c.Helper()
	c.Await(func() error {
		if diff := cmp.Diff(want, c.qosState()); diff != "" {
			return errors.New("the switch's QoS differs (-want +got):\n" + diff)
		}
		return nil
	})
}

func TestQoSRowsAndMeters(t *testing.T) {
	t.Parallel() // It spends most of its time waiting for the check for drift.
	c := newQoSCloud(t)
	node := c.Member("node1")
	c.vsctl1("set Port tapbronze qos=@noop -- --id=@noop create QoS type=linux-noop external_ids:_type=linux-noop")
	onlyNoop := c.qosState()
	wantMetered := func(c cloud) {
		c.Helper()
		c.Await(func() error {
			if flows := c.ofctl1("dump-flows", "table=59"); !strings.Contains(flows, "meter:77") {
				return fmt.Errorf("no flow uses the meter:\n%s", flows)
			}
			return nil
		})
	}

	c.Must(node.L2.Stop(c.Deadline()))
	c.vsctl1(fmt.Sprintf(stockQoS, lab.ExternalNIC, c.vsctl1("get Interface tapgold ofport")))
	c.ofctl1("add-meter", "meter=77,pktps,band=type=drop,rate=5000")
	stock := c.qosState()

	c.step("takeover keeps what is right and removes what is stale", func(c cloud) {
		c.vsctl1(staleQoS)
		c.ofctl1("add-meter", "meter=78,pktps,band=type=drop,rate=1000")
		c.setQoS(allLimits)
		c.startAgents()
		c.wantQoSState(stock)
		wantMetered(c)
		fast := c.Datapath == model.KernelDatapath
		if port := c.node1Port("vm"); port.Accelerated != fast || !fast && !strings.Contains(port.Reason, "limit") {
			c.Errorf("a limited port has the status %+v", port)
		}
	})
	c.step("drift is repaired", func(c cloud) {
		c.vsctl1("set Interface tapvm ingress_policing_burst=1 -- set Queue " + c.vsctl1("get QoS tapvm queues:0") + " other_config:max-rate=5")
		c.vsctl1("clear Port " + lab.ExternalNIC + " qos")
		c.ofctl1("mod-meter", "meter=77,kbps,band=type=drop,rate=5000")
		c.wantQoSState(stock)
	})
	c.step("meters return after a restart of ovs-vswitchd", func(c cloud) {
		c.Must(node.RestartVSwitchd(c.Deadline()))
		c.wantQoSState(stock)
		wantMetered(c)
	})
	c.step("rows and meters go with the port and with the policy", func(c cloud) {
		c.setQoS(policies{"vm": allLimits["vm"]})
		c.Must(c.Unplug(c.Deadline(), "vm"))
		c.wantQoSState(onlyNoop)
	})
	c.step("a meter that cannot be made holds up no port", func(c cloud) {
		c.Must(node.L2.Stop(c.Deadline()))
		c.vsctl1("set Port tapgold other_config:gold_egress=4294901761") // OpenFlow reserves that number.
		c.Topology.Ports = c.Topology.Ports[1:]
		c.setQoS(policies{"gold": "egress: {kpps: 1}"})
		c.Must(node.L2.Start(c.Deadline()))
		c.Await(func() error {
			if sync := c.Status(node).Sync; !strings.Contains(sync.Error, "limit the rate of port gold") || c.node1Port("gold").State != admin.PortUp {
				return fmt.Errorf("the status is %+v, and the port's %+v", sync, c.node1Port("gold"))
			}
			return nil
		})
		c.Must(c.connect("udp", c.endpoint("gold", c.FreshPort()), c.endpoint("bronze", c.FreshPort())).exchange(1))
		c.setQoS(nil)
	})
	c.step("Nova's row outlives a limit", func(c cloud) {
		noop := c.vsctl1("get Port tapbronze qos")
		c.setQoS(policies{"bronze": "ingress: {kbps: 1000}"})
		if got := c.vsctl1("get QoS tapbronze type"); got != "linux-htb" {
			c.Errorf("the port's QoS is of type %s", got)
		}
		c.setQoS(nil)
		if got := c.vsctl1("--bare --columns=_uuid list QoS"); got != noop {
			c.Errorf("the QoS rows are %q, want only %s", got, noop)
		}
		if qdisc := c.Command(node.Namespace, "tc", "qdisc", "show", "dev", "tapbronze"); strings.Contains(qdisc, "htb") {
			c.Errorf("the device is still limited: %s", qdisc)
		}
	})
}
