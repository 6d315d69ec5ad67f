//go:build e2e

// Package check tests "shunt check" and "shunt bundle", and that the operator's commands name the cause of a fault.
package check

import (
	"encoding/json"
	"strings"
	"testing"

	"shunt/agent/diagnose"
	"shunt/lab"
	"shunt/lab/labtest"
)

const cloud = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24, "2001:db8:1::/64"]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
security_groups:
  - name: web
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: icmp}
      - {direction: ingress, protocol: tcp, ports: 443, remote_group: web}
      - {direction: ingress, protocol: udp, ports: 5000-5099}
ports:
  - {name: client, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11, "2001:db8:1::11"], security_groups: [web]}
  - {name: web, node: node1, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [web]}
  - {name: far, node: node2, network: blue, mac: "fa:16:3e:00:01:13", addresses: [10.1.0.13], security_groups: [web]}
routers:
  - name: edge
    node: node1
    interfaces:
      - {network: blue, addresses: [10.1.0.1]}
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips:
      - {address: 203.0.113.12, fixed_ip: 10.1.0.12}
`

// operator runs commands on node1.
type operator struct {
	labtest.Cluster
	*lab.Member
}

func TestOperatorCommands(t *testing.T) {
	c := labtest.Deploy(t, cloud, lab.Options{Accelerate: true, L2Population: true, BeforeAgents: func(c *lab.Cluster) error {
		t.Run("check before the first start", on(c, testFreshNode))
		return nil
	}})
	t.Run("check of a healthy node", on(c, testHealthyNode))
	t.Run("diff foretells a change", on(c, testDiffForetellsAChange))
	t.Run("acceleration is counted as by status", on(c, testAccelerationCount))
	t.Run("changes to traffic", on(c, testChangesToTraffic))
	t.Run("kernel features", on(c, testKernelFeatures))
	t.Run("whose files", on(c, testWhoseFiles))
	t.Run("diff finds drift", on(c, testDiffFindsDrift))
	t.Run("bundle", on(c, testBundle))
	t.Run("bundle of a broken node", on(c, testBundleOfABrokenNode))
	t.Run("faults", on(c, testFaults))
}

func on(c *lab.Cluster, test func(operator)) func(*testing.T) {
	return func(t *testing.T) { test(operator{labtest.Adopt(t, c), c.Members[0]}) }
}

func (n operator) sh(script string) string {
	n.Helper()
	return n.Shell(n.Namespace, script)
}

func (n operator) shunt(args string) []string {
	return append([]string{labtest.Binary(n)}, strings.Fields(args)...)
}

// agentFlags are those that the lab starts the agents with.
const agentFlags = " --accelerate --config-file " + lab.ConfigPath + " --topology " + lab.TopologyPath + " "

// check runs a check that must find no error.
func (n operator) check(args string) (checkup diagnose.Checkup) {
	n.Helper()
	output, succeeded := n.Try(n.Namespace, n.shunt("check --json"+agentFlags+args)...)
	if !succeeded {
		n.Fatal(output)
	}
	n.Must(json.Unmarshal([]byte(output), &checkup))
	return checkup
}

func (n operator) expect(output string, wanted ...string) {
	n.Helper()
	for _, want := range wanted {
		if !strings.Contains(output, want) {
			n.Errorf("%q is missing from:\n%s", want, output)
		}
	}
}
