//go:build e2e

package check

import (
	"fmt"
	"strings"

	"shunt/lab"
)

// checkWith checks the node against another topology and further options.
func (n operator) checkWith(agent, topology, options string) (output string, succeeded bool) {
	n.Helper()
	const candidate = lab.StateDir + "/candidate"
	n.Must(n.WriteFile(candidate+".yaml", topology))
	n.Must(n.WriteFile(candidate+".conf", options))
	return n.Try(n.Namespace, n.shunt("check --agent "+agent+agentFlags+"--topology "+candidate+".yaml --config-file "+candidate+".conf")...)
}

func testAccelerationCount(n operator) {
	shunt := strings.Join(n.shunt(""), "")
	for _, step := range []struct {
		script         string
		ports, routers int
	}{
		{shunt + " fastpath off --port web", 3, 1},
		{shunt + " fastpath off", 0, 0},
		{shunt + " fastpath on", 4, 1},
		// Moving the switch has the agent look at its devices at once.
		{"tc qdisc replace dev tapweb clsact; tc filter add dev tapweb ingress pref 7 u32 match u8 1 0; " + shunt + " fastpath on", 3, 1},
		{"tc filter del dev tapweb ingress pref 7; " + shunt + " fastpath on", 4, 1},
	} {
		n.sh(step.script)
		n.Await(func() error {
			status, err := n.SwitchStatus(n.Context())
			fast := 0
			for _, port := range status.Ports {
				if port.Accelerated {
					fast++
				}
			}
			if err != nil || fast != step.ports {
				return fmt.Errorf("after %s, status has %d fast ports, not %d (%w)", step.script, fast, step.ports, err)
			}
			return nil
		})
		output, _ := n.Try(n.Namespace, n.shunt("check"+agentFlags)...)
		n.expect(output, fmt.Sprint(step.ports, " of 4 wired ports would be accelerated"), fmt.Sprint(step.routers, " of 1 routers would be accelerated"))
	}
}

// testChangesToTraffic has the running agent's stateful flows stand for those of Zed's.
func testChangesToTraffic(n operator) {
	stateless := strings.Replace(cloud, "    rules:", "    stateless: true\n    rules:", 1)
	for _, c := range []struct {
		topology, options, want string
		passes                  bool
	}{
		{stateless, "", "client, web: its stateless security groups are enforced as stateful ones", false},
		{strings.Replace(stateless, "ingress, protocol: icmp", "ingress", 1), "", "rules allow the replies", true},
		{cloud, "[securitygroup]\nfirewall_driver = noop", "client, web: its security groups are enforced, and would cease to be", true},
	} {
		output, passed := n.checkWith("l2-agent", c.topology, c.options)
		if n.expect(output, c.want); passed != c.passes {
			n.Errorf("passed: %t, want %t:\n%s", passed, c.passes, output)
		}
	}
}

// testKernelFeatures takes tc's word for what this kernel has.
func testKernelFeatures(n operator) {
	_, polices := n.Try(n.Namespace, "unshare", "--net", "sh", "-ec", `tc qdisc add dev lo ingress
		tc filter add dev lo ingress protocol ip u32 match u32 0 0 police rate 1mbit burst 64k drop`)
	for agent, limited := range map[string]string{
		"l2-agent": strings.Replace(cloud, "name: web, node: node1,", "name: web, node: node1, qos: {egress: {kbps: 1000}},", 1),
		"l3-agent": strings.Replace(cloud, "fixed_ip: 10.1.0.12", "fixed_ip: 10.1.0.12, rate_limits: {ingress: {kbps: 1000}}", 1),
	} {
		options := "[agent]\nextensions = " + map[string]string{"l2-agent": "qos", "l3-agent": "fip_qos"}[agent]
		if output, passed := n.checkWith(agent, cloud, options); !passed {
			n.Errorf("while nothing has a limit:\n%s", output)
		}
		output, passed := n.checkWith(agent, limited, options)
		if n.expect(output, "act_police"); passed != polices {
			n.Errorf("passed: %t, but tc can police: %t:\n%s", passed, polices, output)
		}
	}
}

func testWhoseFiles(n operator) {
	const path = lab.StateDir + "/routers.ini"
	for options, want := range map[string]string{
		"[agent]\nextensions = port_forwarding": "pass --agent l3-agent",
		"agent_mode = dvr_snat":                 "pass --agent l3-agent",
		"[agent]\nextensions = qso":             `the nearest name is "qos"`,
	} {
		n.Must(n.WriteFile(path, "[DEFAULT]\ntransport_url = rabbit://127.0.0.1/\n"+options))
		output, passed := n.Try(n.Namespace, n.shunt("check --config-file "+path)...)
		if n.expect(output, want); passed || strings.Contains(output, "that Shunt implements") {
			n.Errorf("with %s:\n%s", options, output)
		}
	}
}
