//go:build e2e

package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/diagnose"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// footprint is all that a check could have left behind. OVSDB's next_cfg rises with any write by an agent.
const footprint = `
ovs-vsctl get Open_vSwitch . next_cfg manager_options
ovs-vsctl show
ovs-vsctl --columns=name,tag,other_config list Port
for bridge in $(ovs-vsctl list-br); do ovs-ofctl dump-flows --no-stats --rsort $bridge; done
find /run /sys/fs/bpf | sort
ls /sys/class/net
cat /proc/self/mounts
grep . /proc/sys/net/netfilter/nf_conntrack_tcp_* || true`

func testFreshNode(n operator) {
	before := n.sh(footprint)
	output, succeeded := n.Try(n.Namespace, n.shunt("check --diff --log-file /run/agent.log"+agentFlags)...)
	if !succeeded {
		n.Fatal(output)
	}
	n.expect(output, "br-tun (to be created)", "the fast path's programs load", "2 of 2 wired ports would be accelerated",
		"+ bridge br-tun", "+ port vxlan-0a5b0002 type=vxlan", "~ port tapweb tag=1", "+ flow table=82", "+ namespace qrouter-edge",
		"+ address 203.0.113.12/32", "+ route 0.0.0.0/0 via 203.0.113.1", "-j DNAT --to-destination 10.1.0.12", "+ daemon haproxy")
	if diff := cmp.Diff(before, n.sh(footprint)); diff != "" {
		n.Errorf("the check changed the node:\n%s", diff)
	}
}

func testHealthyNode(n operator) {
	checkup := n.check("--diff")
	if checkup.Changes == nil || len(checkup.Changes) > 0 {
		n.Errorf("the running agents' own work would be changed: %+v", checkup.Changes)
	}
	var texts []string
	for _, finding := range checkup.Findings {
		if texts = append(texts, finding.Text); finding.Severity != diagnose.SeverityOK && finding.Subject != "fast path" {
			n.Errorf("%+v", finding)
		}
	}
	n.expect(strings.Join(texts, "\n"), "4 of 4 plugged ports would be wired", "4 of 4 wired ports would be accelerated",
		"1 of 1 routers would be accelerated", "fits VXLAN networks up to 1450")
	if changes := n.check("").Changes; changes != nil {
		n.Errorf("changes are listed without --diff: %v", changes)
	}
}

// testDiffForetellsAChange compares the forecast with what the agents then do.
func testDiffForetellsAChange(n operator) {
	const candidate = lab.StateDir + "/candidate.yaml"
	changed := strings.NewReplacer("ports: 443", "ports: 8443", "203.0.113.12", "203.0.113.14").Replace(cloud)
	n.Must(n.WriteFile(candidate, changed))
	var foretold []string
	for _, change := range n.check("--diff --topology " + candidate).Changes {
		if change.Kind == "flow" || change.Kind == "rule" {
			foretold = append(foretold, sign(change.Action == model.Add)+normalise(change.Text))
		}
	}

	// Flows with a timeout are learned, and come and go by themselves.
	state := func() []string {
		return strings.Split(n.sh(`for bridge in br-int br-tun br-ex; do
				ovs-ofctl -O OpenFlow14 dump-flows --no-stats $bridge | grep -v -e '^ cookie=[^ ]* table=[0-9]*, [a-z]*_timeout'
			done
			ip netns exec qrouter-edge iptables-save | grep ^-A`), "\n")
	}
	before := state()
	n.apply(changed)
	after := state()
	n.apply(cloud)
	var happened []string
	for _, line := range slices.Concat(before, after) {
		if added := slices.Contains(after, line); added != slices.Contains(before, line) {
			happened = append(happened, sign(added)+normalise(line))
		}
	}
	slices.Sort(foretold)
	slices.Sort(happened)
	if diff := cmp.Diff(happened, foretold); diff != "" {
		n.Errorf("-happened +foretold:\n%s", diff)
	}
	n.expect(strings.Join(foretold, "\n"), "tp_dst=443", "tp_dst=8443", "203.0.113.12", "203.0.113.14")
}

func sign(added bool) string {
	if added {
		return "+"
	}
	return "-"
}

// normalise drops what comes before a flow's priority or a rule's chain.
func normalise(line string) string {
	return line[max(strings.Index(line, "priority="), strings.Index(line, "-A "), 0):]
}

func (n operator) apply(text string) {
	n.Helper()
	file, err := topology.Parse("topology", []byte(text))
	n.Must(err)
	n.Must(n.Apply(n.Context(), file))
}

// testDiffFindsDrift stops the agents, which would repair it.
func testDiffFindsDrift(n operator) {
	n.Must(n.L2.Stop(n.Context()))
	n.Must(n.L3.Stop(n.Context()))
	n.sh(`ovs-ofctl add-flow br-int table=60,priority=7,actions=drop
		ovs-vsctl set Interface vxlan-0a5b0002 options:df_default=false
		ip netns add qrouter-gone
		ip -n qrouter-edge address add 10.1.0.99/32 dev $(ip netns exec qrouter-edge ls /sys/class/net | grep ^qr-)
		ip netns exec qrouter-edge iptables -A neutron-l3-agent-FORWARD -p sctp -j DROP`)
	output, _ := n.Try(n.Namespace, n.shunt("check --diff"+agentFlags)...)
	n.expect(output, "- flow table=60 priority=7 actions=drop", "~ port vxlan-0a5b0002", "- namespace qrouter-gone", "- address 10.1.0.99/32",
		"- rule iptables -t filter -A neutron-l3-agent-FORWARD -p sctp -j DROP", "0 to add, 4 to remove, 1 to alter")

	n.Must(n.L2.Start(n.Context()))
	n.Must(n.L3.Start(n.Context()))
	n.Must(n.Sync(n.Context()))
	n.Await(func() error {
		if changes := n.check("--diff").Changes; len(changes) > 0 {
			return fmt.Errorf("the agents have left %+v", changes)
		}
		return nil
	})
}
