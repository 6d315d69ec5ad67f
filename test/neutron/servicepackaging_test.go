//go:build e2e && stock

package neutron

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
	"shunt/test/container"
)

// expectBoot has a new VM lease its address, and asks for its metadata on the socket. It then deletes the port, whose
// lease must go for the next call to succeed.
func (s site) expectBoot(n *node, network *network, socket string) {
	s.Helper()
	address := netip.MustParseAddr("10.7.0.50")
	v := s.bootInstance(n, network, "vm", at(address))
	s.Must(labtest.Equal(s.askDHCP(v, lab.Udhcpc)["ip"], address.String()))
	s.Await(func() error {
		conn, err := net.Dial("unix", socket)
		if err != nil {
			return err
		}
		return isInstance(askMetadata(conn, "X-Neutron-Network-ID: "+network.id, "X-Forwarded-For: "+address.String()))("vm")
	})
	s.request(http.MethodDelete, "ports/"+v.id, nil, nil)
}

// moveServices follows the first steps for the DHCP and metadata agents, on a machine that has the package.
func (m machine) moveServices() {
	run := func(commands string) string {
		m.Helper()
		output, succeeded := m.try(commands)
		if !succeeded {
			m.Fatalf("%s\n%s", commands, output)
		}
		return output
	}
	m.addNova(m.node)
	// The socket is in the folder that the machine shares with the node.
	const folder = "/run/openvswitch/metadata"
	run(fmt.Sprintf(`install -d -o neutron %s; cd /etc/neutron
		printf '[DEFAULT]\nmetadata_proxy_socket = %[1]s/socket\n' >>neutron.conf
		printf '[DEFAULT]\nenable_isolated_metadata = true\n' | cat l3_agent.ini - >dhcp_agent.ini
		echo '%s' >metadata_agent.ini
		rm -f /etc/rc?.d/K*neutron-{dhcp,metadata}-agent
		systemctl enable --now neutron-dhcp-agent neutron-metadata-agent`, folder, withNova))
	m.Await(func() error { _, err := m.agentID(m.node, stockDHCP); return err })
	network := m.addNetwork(true, "10.7.0.0/24")
	// The stock agent of Zed would probe for a duplicate of the IPv6 metadata address.
	run(fmt.Sprintf(`ip netns add qdhcp-%s; ip -n qdhcp-%[1]s link set lo up
		nsenter --net=/run/netns/qdhcp-%[1]s sysctl -w net.ipv6.conf.default.accept_dad=0`, network.id))
	m.scheduleDHCP(network, m.node)
	boots := func() { m.expectBoot(m.node, network, m.Path(folder+"/socket")) }
	served := func() {
		m.Await(func() error {
			status, _ := m.try("shunt status")
			return labtest.Matches(status, `(?s)DHCP agent.*in sync.*`+network.id+` +- +up .*Metadata agent.*in sync`)
		})
	}
	dnsmasq := func() string { return run("pgrep -x -r R,S,D dnsmasq") }
	boots()

	adopted := dnsmasq()
	m.follow("Check and start them")
	served()
	boots()
	boots()
	m.Must(labtest.Equal(dnsmasq(), adopted))

	// These daemons get only what the unit grants.
	run("systemctl stop shunt-dhcp-agent; kill " + strings.TrimSpace(adopted) + " $(cat /var/lib/neutron/external/pids/" + network.id + ".pid.haproxy); systemctl start shunt-dhcp-agent")
	served()
	boots()
	own := dnsmasq()
	m.Must(labtest.Matches(run("ps -o user= -p "+own), "^nobody\n$"))
	run("systemctl restart shunt-dhcp-agent shunt-metadata-agent")
	served()
	boots()
	m.Must(labtest.Equal(dnsmasq(), own))

	m.follow("Move them back")
	boots()
	m.Must(labtest.Equal(len(strings.Fields(dnsmasq())), 1))
}

func TestServicesWorkInTheContainersOfTheRecipes(t *testing.T) {
	for name, recipe := range map[string]func(testing.TB) (dhcp, metadata container.Spec){
		"kolla-ansible": container.KollaServices, "OpenStack-Helm": container.HelmServices,
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			const folder = lab.StateDir + "/sockets"
			n := s.addNodeWith(withL2Population+withNova+"enable_isolated_metadata = true\nmetadata_proxy_socket = "+folder+"/socket\n", shuntL2)
			s.addNova(n)
			s.Shell(n.Namespace, `install -d -o neutron "$1"`, folder)
			start := func(p program, spec container.Spec) *container.Container {
				c := container.Start(t, n.Host, spec, "--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath)
				n.running[p] = c.Process
				s.ShowLogOnFailure(c.Process)
				s.awaitSync(n, p)
				return c
			}
			dhcpSpec, metadataSpec := recipe(t)
			dhcp, metadata := start(shuntDHCP, dhcpSpec), start(shuntMetadata, metadataSpec)
			status, err := metadata.Exec(t.Context(), "root", "sh", "-c", "cat /proc/$(pgrep -x neutron-metadat)/status")
			s.Must(errors.Join(err, labtest.Matches(status, `(?s)\nUid:\t[1-9].*\nCapEff:\t0+\n`)))
			network := s.addNetwork(true, "10.7.0.0/24")
			s.scheduleDHCP(network, n)
			s.expectBoot(n, network, n.Path(folder+"/socket"))

			// dnsmasq ends with the container.
			dhcp.Kill()
			s.Await(func() error {
				return labtest.Equal(s.Shell(n.Namespace, "pgrep -l 'neutron-dhcp|dnsmasq' || true"), "")
			})
			start(shuntDHCP, dhcpSpec)
			s.expectBoot(n, network, n.Path(folder+"/socket"))
		})
	}
}
