//go:build e2e

package check

import (
	"fmt"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const extraConfig = lab.StateDir + "/extra.conf"

// A fault is something that goes wrong on real nodes.
type fault struct {
	name string
	// command must succeed before the fault is staged, and name the cause after. faulty replaces it then, if set.
	command, faulty []string
	// stage undoes its work in a cleanup.
	stage func(operator)
	cause []string
	// harmless says that the fault is only a warning, so that the command still exits with 0.
	harmless bool
}

func script(do, undo string) func(operator) {
	return func(n operator) {
		n.sh(do)
		n.Cleanup(func() { n.sh(undo) })
	}
}

func option(text string) func(operator) {
	return func(n operator) {
		n.Must(n.WriteFile(extraConfig, text))
		n.Cleanup(func() { n.Must(n.WriteFile(extraConfig, "")) })
	}
}

func edit(from, to string) func(operator) {
	return func(n operator) { n.apply(strings.Replace(cloud, from, to, 1)) }
}

func testFaults(n operator) {
	n.Must(n.WriteFile(extraConfig, ""))
	checkL2 := n.shunt("check --agent l2-agent" + agentFlags + "--config-file " + extraConfig)
	checkL3 := n.shunt("check --agent l3-agent" + agentFlags)
	status := n.shunt("status")
	const toWeb = "trace --from client --to 10.1.0.12 --proto tcp --port 443"
	mirror := script("ovs-vsctl -- --id=@m create Mirror name=m -- add Bridge br-int mirrors @m", "ovs-vsctl clear Bridge br-int mirrors")

	for _, f := range []fault{
		{
			name: "missing rule", command: n.shunt(toWeb), stage: edit("ports: 443", "ports: 80"),
			cause: []string{"port web: no ingress rule of its security groups (web) allows"},
		},
		{
			name: "spoofed address", command: n.shunt(toWeb + " --source 10.1.0.11"), faulty: n.shunt(toWeb + " --source 10.1.0.99"),
			cause: []string{"spoofed source: 10.1.0.99"},
		},
		{
			name: "unbound port", command: n.shunt(toWeb), stage: edit("name: client, node: node1", "name: client, node: node2"),
			cause: []string{"client", "unbound"},
		},
		{
			name: "wrong MTU", command: checkL2,
			stage: script("ip link set "+lab.UnderlayNIC+" mtu 1400", "ip link set "+lab.UnderlayNIC+" mtu 1500"),
			cause: []string{"client, web: MTU 1450 on vxlan network blue needs 1500", "which has 1400", "fix: raise the MTU"},
		},
		{
			name: "missing bridge", command: checkL2, stage: option("[ovs]\nbridge_mappings = external:br-typo"),
			cause: []string{"bridge br-typo of physical network external does not exist", "fix: run ovs-vsctl add-br br-typo"},
		},
		{
			name: "unmapped physical network", command: checkL2, stage: option("[ovs]\nbridge_mappings = physnet1:br-ex"),
			cause: []string{`physical network "external" is not in bridge_mappings`},
		},
		{
			name: "refused option", command: checkL2, stage: option("[securitygroup]\nfirewall_driver = vendor.Firewall"),
			cause: []string{"extra.conf:2", "a firewall driver that Shunt implements"},
		},
		{
			name: "ports plugged for another firewall", command: slices.Concat(checkL2, []string{"--diff"}), harmless: true,
			stage: option("[securitygroup]\nfirewall_driver = iptables_hybrid"),
			cause: []string{"client, web: not plugged through a Linux bridge", "+ chain -t filter neutron-openvswi-iweb", "+ ipset member NIPv4web 10.1.0.13/32"},
		},
		{
			name: "lost tunnel address", command: checkL2,
			stage: func(n operator) {
				device := strings.Fields(n.sh("ip -brief address show to 10.91.0.1"))[0]
				device, _, _ = strings.Cut(device, "@")
				script("ip address del 10.91.0.1/24 dev "+device, "ip address add 10.91.0.1/24 dev "+device)(n)
			},
			cause: []string{"no device has the address 10.91.0.1", "fix: set [ovs] local_ip"},
		},
		{
			name: "no BPF file system", command: checkL2,
			faulty: append([]string{"unshare", "--mount", "sh", "-ec", `umount /sys/fs/bpf; exec "$@"`, "sh"}, checkL2...),
			cause:  []string{"/sys/fs/bpf/shunt is not on a BPF file system"},
		},
		{
			name: "missing capability", command: checkL2, faulty: append([]string{"setpriv", "--bounding-set=-bpf,-sys_admin"}, checkL2...),
			cause: []string{"lacks CAP_BPF", "the kernel refused the programs"},
		},
		{
			name: "missing program", command: checkL3, faulty: append([]string{"PATH=/run"}, checkL3...),
			cause: []string{"haproxy is not in PATH", "iptables-restore is not in PATH"},
		},
		{name: "mirror, by check", command: checkL2, stage: mirror, cause: []string{"bridge br-int has a mirror", "0 of 4 wired ports"}, harmless: true},
		{name: "mirror, by status", command: status, stage: mirror, cause: []string{"bridge br-int has a mirror"}, harmless: true},
		{
			name: "stray port", command: checkL2, harmless: true,
			stage: func(n operator) {
				_, err := n.Plug(n.Context(), lab.VMSpec{Port: "stray", MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 9, 9}})
				n.Must(err)
				n.Cleanup(func() { n.sh("ovs-vsctl del-port tapstray") })
			},
			cause: []string{"stray: unbound", "[DEFAULT] host"},
		},
		{
			name: "ovs-vswitchd is down", command: checkL2, stage: func(n operator) { n.VSwitchd.Kill() },
			cause: []string{"find ovs-vswitchd", "fix: start ovs-vswitchd"},
		},
	} {
		n.Step(f.name, func(c labtest.Cluster) { f.test(operator{c, n.Member}) })
	}
}

func (f fault) test(n operator) {
	names := func(output string) bool {
		for _, cause := range f.cause {
			if !strings.Contains(output, cause) {
				return false
			}
		}
		return true
	}
	// The node may still be recovering from the last fault.
	n.apply(cloud)
	n.Await(func() error {
		if output, succeeded := n.Try(n.Namespace, f.command...); !succeeded || names(output) {
			return fmt.Errorf("before the fault:\n%s", output)
		}
		return nil
	})
	if f.stage != nil {
		f.stage(n)
	}
	if f.faulty != nil {
		f.command = f.faulty
	}
	n.Await(func() error {
		output, succeeded := n.Try(n.Namespace, f.command...)
		if succeeded != f.harmless || !names(output) {
			return fmt.Errorf("want %q, and success to be %t:\n%s", f.cause, f.harmless, output)
		}
		return nil
	})
}
