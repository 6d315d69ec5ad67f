//go:build e2e

package traffic_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

func TestOperation(t *testing.T) {
	// bpftool takes long to print a cache of the default size.
	c := newCloud(t, bystanderPorts, lab.Options{L2Population: true, Config: "[fastpath]\nmax_flows = 256"})
	c.step("status and bpftool show the fast path", cloud.readable)
	c.step("a bad topology keeps the last good state", cloud.badTopology)
	c.step("ports with a conntrack helper stay on OVS", cloud.servicePorts)
	c.step("a rate-limited port stays on OVS", cloud.rateLimited)
	c.step("a mirrored port stays on OVS", cloud.mirrored)
	c.step("a full map keeps only one network on OVS", cloud.fullMap)
	c.step("an unusable pin path leaves OVS alone at work", cloud.unusablePinPath)
}

func (c cloud) readable() {
	c.wantFast(c.open("udp", "far"))
	node := c.Member("node1")
	output, err := node.Shunt(c.Deadline(), "status", "--json")
	c.Must(err)
	var status admin.SwitchStatus
	c.Must(json.Unmarshal([]byte(output), &status))
	var misses uint64
	for _, count := range status.FastPath.MissReasons {
		misses += count
	}
	hook := map[model.Datapath]string{model.KernelDatapath: "tc", model.UserspaceDatapath: "xdp"}[c.Datapath]
	if fast := status.FastPath; !fast.Enabled || fast.Hook != hook || fast.Hits == 0 || misses == 0 || misses != fast.Misses {
		c.Errorf("status --json has %+v", fast)
	}
	output, err = node.Shunt(c.Deadline(), "status")
	c.Must(err)
	if !regexp.MustCompile(`(?m)^client +- +10\.0\.0\.1,fd00::1 +tapclient +up +blue +\d+ +[\d.]+% +fast$`).MatchString(output) {
		c.Errorf("status has no line for an accelerated client:\n%s", output)
	}
	for pin, field := range map[string]string{"flows": "destination_port", "devices": "mtu", "counters": "hits"} {
		if dump := c.dumpMap(node, pin); !strings.Contains(dump, `"`+field+`":`) {
			c.Errorf("bpftool prints no field %s for %s:\n%.500s", field, pin, dump)
		}
	}
}

func (c cloud) badTopology() {
	node, flows := c.Member("node1"), c.openAll()
	before := c.Status(node).Sync
	c.during(flows, func() {
		c.Must(node.WriteFile(lab.TopologyPath, "nodes:\n  - {name: node1, tunel_address: 10.91.0.1}\n"))
		c.Must(node.L2.Process.Signal(syscall.SIGHUP))
		c.Await(func() error {
			const want = lab.TopologyPath + `:2: nodes[0]: unknown key "tunel_address"`
			if got := c.Status(node).Source.Error; !strings.Contains(got, want) {
				return fmt.Errorf("status has the error %q, want %q", got, want)
			}
			if !strings.Contains(node.L2.Process.Log(), lab.TopologyPath+":2:") {
				return errors.New("the log does not name line 2")
			}
			return nil
		})
	})
	c.wantFast(c.open("tcp", "far"))
	if got := c.Status(node).Sync; !reflect.DeepEqual(got, before) {
		c.Errorf("sync is %+v, and was %+v", got, before)
	}
	c.Must(c.Apply(c.Deadline(), c.Topology))
	if got := c.Status(node).Source.Error; got != "" {
		c.Errorf("after a good file, status still has %q", got)
	}
}

func (c cloud) servicePorts() {
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = []topology.Rule{{Direction: model.Ingress}} })
	to := func(network string, port uint16) *flow {
		return c.connect(network, c.endpoint("client", c.FreshPort()), c.endpoint("far", port))
	}
	c.wantSlow(to("tcp", 21), to("udp", 69))
	c.wantFast(to("udp", 70))
}

// staysSlow checks that a feature of OVS takes the port "near" off the fast path for as long as it is set. whileSet
// returns once OVS has put the feature into effect.
func (c cloud) staysSlow(reason string, set, unset []string, whileSet func()) {
	node := c.Member("node1")
	affected := c.open("udp", "near")
	c.wantFast(affected)
	c.Command(node.Namespace, append([]string{"ovs-vsctl"}, set...)...)
	undo := func() { c.Command(node.Namespace, append([]string{"ovs-vsctl"}, unset...)...) }
	c.Cleanup(undo)
	c.Await(func() error {
		for _, port := range c.Status(node).Ports {
			if port.ID == "near" && !port.Accelerated && strings.Contains(port.Reason, reason) {
				return nil
			}
		}
		return fmt.Errorf("status does not blame a %s: %+v", reason, c.Status(node).Ports)
	})
	whileSet()
	c.wantSlow(affected)
	undo()
	// The kernel drops what a device sends while it gains or loses a qdisc. TCP finds out when that is over.
	c.wantFast(c.open("tcp", "near"), affected)
}

func (c cloud) rateLimited() {
	device := c.VM("near").Device
	column := "ingress_policing_rate"
	if c.Datapath == model.KernelDatapath {
		column = "ingress_policing_kpkts_rate" // There the fast path keeps a policer's bandwidth.
	}
	c.staysSlow("rate",
		[]string{"set", "Interface", device, column + "=100000", "ingress_policing_burst=80000"},
		[]string{"set", "Interface", device, column + "=0", "ingress_policing_burst=0"},
		func() {
			c.wantFast(c.open("udp", "far"))
			// Only with TC do the programs sit where OVS puts its policer.
			if c.Datapath != model.KernelDatapath {
				return
			}
			c.Await(func() error {
				filters := c.Command(c.Member("node1").Namespace, "tc", "filter", "show", "dev", device, "ingress")
				if !strings.Contains(filters, "police") {
					return fmt.Errorf("OVS's policer is not on the device, which has:\n%s", filters)
				}
				return nil
			})
		})
}

func (c cloud) mirrored() {
	c.staysSlow("mirror",
		strings.Fields(fmt.Sprintf("--id=@port get Port %s -- --id=@out get Port %s "+
			"-- --id=@mirror create Mirror name=m select-dst-port=@port output-port=@out -- add Bridge %s mirrors @mirror",
			c.VM("near").Device, c.VM("bare").Device, lab.IntegrationBridge)),
		[]string{"clear", "Bridge", lab.IntegrationBridge, "mirrors"},
		func() {
			// OVS 3.1 does not give a new mirror to the flows that its datapath has already.
			c.Command(c.Member("node1").Namespace, "ovs-appctl", lab.EmptyCache)
			frame := c.udpFrame(identity4(c.VM("client")), identity4(c.VM("near")), c.FreshPort(), c.FreshPort())
			mirror := c.wire("client", "bare")
			for range 5 {
				mirror.wantPassed(frames{"a mirrored copy": frame})
			}
		})
}

func (c cloud) unusablePinPath() {
	const notBPF = lab.StateDir + "/pins"
	node := c.Member("node1")
	c.FastPath("detach")
	c.Must(node.L2.Stop(c.Deadline()))
	config, err := os.ReadFile(node.Path(lab.ConfigPath))
	c.Must(err)
	c.Must(node.WriteFile(lab.ConfigPath, string(config)+"[fastpath]\npin_path = "+notBPF+"\n"))
	c.startAgents()

	if fast := c.Status(node).FastPath; fast.Enabled || !strings.Contains(fast.Reason, notBPF) {
		c.Errorf("status has %+v", fast)
	}
	if !strings.Contains(node.L2.Process.Log(), notBPF) {
		c.Error("the log does not name the pin path")
	}
	c.wantSlow(c.openAll()...)
	w := c.wire("client", "near")
	port := c.FreshPort()
	probe := func() frames {
		return frames{"UDP": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), port)}
	}
	w.wantPassed(probe())
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	w.wantDropped(probe())
}
