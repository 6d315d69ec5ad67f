//go:build e2e

package packaging

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// unit holds the settings of a systemd unit.
type unit map[string]string

func readUnit(t *testing.T, agent admin.Agent) unit {
	u := unit{}
	text := readFile(t, fmt.Sprintf("../../packaging/systemd/shunt-%s.service.in", agent))
	for line := range strings.SplitSeq(strings.ReplaceAll(text, "\\\n", " "), "\n") {
		if key, value, ok := strings.Cut(line, "="); ok && line[0] != '#' {
			u[key] = value
		}
	}
	return u
}

func (u unit) capabilities() []string { return strings.Fields(u["AmbientCapabilities"]) }

// service is an agent that was started as systemd would start it.
type service struct {
	*lab.Process
	notifications *net.UnixConn
}

// prepareForUnits gives the node an /etc/neutron of its own, with the files that the units name.
func prepareForUnits(t *testing.T, node *lab.Node) {
	labtest.For(t).Shell(node.Namespace, `
		mount -n -t tmpfs -o mode=755 tmpfs /etc/neutron
		cd /etc/neutron
		mkdir -p agent.conf.d plugins/ml2
		cp "$1" neutron.conf
		printf '[DEFAULT]\ntransport_url = rabbit://127.0.0.1:5672/\n' >>neutron.conf
		printf '[securitygroup]\nfirewall_driver = openvswitch\n' >plugins/ml2/openvswitch_agent.ini
		printf '[fastpath]\nenabled = true\n' >agent.conf.d/shunt.conf
		touch l3_agent.ini`, lab.ConfigPath)
}

// start runs the unit's command with its user and capabilities, less the one named by without.
func (u unit) start(t *testing.T, node *lab.Node, without string, args ...string) service {
	t.Helper()
	set := func(key string) string {
		names := slices.DeleteFunc(strings.Fields(u[key]), func(name string) bool { return name == without })
		return strings.ToLower(strings.ReplaceAll("-all"+strings.Join(names, ""), "CAP_", ",+"))
	}
	socket := fmt.Sprint("/run/notify-", time.Now().UnixNano())
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: node.Path(socket)})
	labtest.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	labtest.Must(t, os.Chmod(node.Path(socket), 0o777))
	command := strings.Fields(u["ExecStart"])
	process, err := node.Start(command[1], slices.Concat([]string{
		"NOTIFY_SOCKET=" + socket, "WATCHDOG_USEC=600000", "setpriv", "--reuid", u["User"], "--regid", u["Group"], "--init-groups",
		"--no-new-privs", "--bounding-set", set("CapabilityBoundingSet"),
		"--inh-caps", set("AmbientCapabilities"), "--ambient-caps", set("AmbientCapabilities"), labtest.Binary(t),
	}, command[1:], args)...)
	labtest.Must(t, err)
	return service{process, conn}
}

// afterStop runs what systemd runs after the agent has ended. The unit fails unless that succeeds.
func (u unit) afterStop(t *testing.T, node *lab.Node) {
	t.Helper()
	post := maps.Clone(u)
	post["ExecStart"] = u["ExecStopPost"]
	command := post.start(t, node, "")
	if status, err := command.Wait(t.Context()); status != 0 || err != nil {
		t.Fatalf("ExecStopPost ended with status %d (%v):\n%s", status, err, command.Log())
	}
}

// expect reads notifications until each of the patterns has matched one.
func (s service) expect(t *testing.T, patterns ...string) {
	t.Helper()
	labtest.Must(t, s.notifications.SetDeadline(time.Now().Add(labtest.Patience)))
	for buffer := make([]byte, 4096); len(patterns) > 0; {
		n, err := s.notifications.Read(buffer)
		if err != nil {
			t.Fatalf("%s has not notified %q: %v", s, patterns, errors.Join(err, s.Exited()))
		}
		patterns = slices.DeleteFunc(patterns, func(pattern string) bool { return labtest.Matches(string(buffer[:n]), pattern) == nil })
	}
}

// drain keeps reading, as systemd does: a sender blocks once ten notifications are waiting.
func (s service) drain(t *testing.T) (stopping <-chan struct{}) {
	labtest.Must(t, s.notifications.SetDeadline(time.Time{}))
	heard := make(chan struct{})
	go func() {
		for buffer := make([]byte, 4096); ; {
			n, err := s.notifications.Read(buffer)
			if err != nil {
				return
			}
			if string(buffer[:n]) == "STOPPING=1" {
				close(heard)
			}
		}
	}()
	return heard
}

// run waits for readiness, a sign of life and the patterns. It returns a function that stops the service.
func (s service) run(t *testing.T, patterns ...string) (stop func()) {
	t.Helper()
	s.expect(t, append(patterns, "^READY=1$", "^WATCHDOG=1$")...)
	stopping := s.drain(t)
	return func() {
		t.Helper()
		labtest.Must(t, s.Signal(syscall.SIGTERM))
		select {
		case <-stopping:
		case <-time.After(labtest.Patience):
			t.Fatalf("%s has not said that it stops", s)
		}
		if status, err := s.Wait(t.Context()); status != 0 || err != nil {
			t.Fatalf("%s ended with status %d (%v)", s, status, err)
		}
	}
}

func TestAgentsWorkAsTheirUnitsRunThem(t *testing.T) {
	t.Parallel()
	s := newFreshNodes(t)
	node, l2, l3 := s.nodes[0], readUnit(t, admin.L2), readUnit(t, admin.L3)
	follow := []string{"--topology", lab.TopologyPath}
	for _, node := range s.nodes {
		prepareForUnits(t, node)
	}

	l2.afterStop(t, node)

	// Nothing listens on the broker's port.
	for _, u := range []unit{l2, l3} {
		u.start(t, node, "").run(t, "^STATUS=neutron: .*refused")()
	}

	l2.start(t, s.nodes[1], "", follow...).run(t)
	stopL2, stopL3 := l2.start(t, node, "", follow...).run(t), l3.start(t, node, "", follow...).run(t, "^STATUS=in sync$")
	s.expectAcceleration()

	daemons := func() (pids string) {
		for _, daemon := range []string{"haproxy", "radvd"} {
			labtest.For(t).AwaitThat(daemon+" has given up its privileges", func() error { return hasCapabilities(t, node.Host, s.procStatus(daemon), 0) })
			pids += readFile(t, node.Path(stateDir+"/external/pids/r1.pid."+daemon))
		}
		return pids
	}
	before := daemons()
	owners := labtest.For(t).Shell(node.Namespace, `cd "$1"; stat -c '%U %a %n' ns-metadata-proxy ns-metadata-proxy/* ra ra/* external/pids external/pids/*.haproxy`, stateDir)
	if want := "neutron 755 ns-metadata-proxy\nneutron 444 ns-metadata-proxy/r1.conf\nneutron 755 ra\nneutron 444 ra/r1.radvd.conf\n" +
		"neutron 755 external/pids\nroot 644 external/pids/r1.pid.haproxy\n"; owners != want {
		t.Errorf("the files have the owners\n%swant\n%s", owners, want)
	}

	// With this mode, systemd signals the agent alone, as stopL3 does.
	if mode := l3["KillMode"]; mode != "process" {
		t.Errorf("KillMode is %q", mode)
	}
	stopL2()
	l2.afterStop(t, node)
	stopL3()
	stopL2 = l2.start(t, node, "", follow...).run(t)
	restarted := l3.start(t, node, "", follow...)
	stopL3 = restarted.run(t)
	s.expectAcceleration()
	if after := daemons(); after != before {
		t.Errorf("the daemons were the processes %q, and are %q after a restart", before, after)
	}

	withoutRouter, _, _ := strings.Cut(topology, "routers:")
	labtest.Must(t, node.WriteFile(lab.TopologyPath, withoutRouter))
	labtest.Must(t, restarted.Signal(syscall.SIGHUP))
	labtest.For(t).AwaitThat("the router and its daemons have gone", func() error {
		return labtest.Matches(labtest.For(t).Shell(node.Namespace, `ls /run/netns; pgrep -l 'haproxy|radvd' || true`), "^$")
	})
	stopL3()
	stopL2()

	for _, capability := range l3.capabilities() {
		if capability == "CAP_NET_BIND_SERVICE" {
			continue // Only strongSwan needs it.
		}
		expectFailure(t, l3.start(t, node, capability, follow...).Process, "l3-agent lacks "+capability+` \([^)]+\);`)
	}
	for _, capability := range l2.capabilities() {
		if capability == "CAP_NET_RAW" {
			continue // Only iptables_hybrid needs it.
		}
		agent := l2.start(t, node, capability, follow...)
		if capability == "CAP_DAC_OVERRIDE" {
			expectFailure(t, agent.Process, "l2-agent lacks "+capability)
			continue
		}
		stop := agent.run(t, "^STATUS=in sync$")
		status, err := node.SwitchStatus(t.Context())
		labtest.Must(t, err)
		labtest.Must(t, labtest.Matches(strings.Join(status.Warnings, "\n"), "the fast path lacks "+capability+` \([^)]+\);`))
		s.expectTraffic(s.vms[1].Namespace, s.vms[0].IPv4(), false)
		stop()
	}
}

func TestHybridFirewallAndHARoutersWorkAsTheUnitsRunThem(t *testing.T) {
	t.Parallel()
	s := newFreshNodesFor(t, model.HybridFirewall)
	node, l2, l3 := s.nodes[0], readUnit(t, admin.L2), readUnit(t, admin.L3)
	prepareForUnits(t, node)
	labtest.Must(t, node.WriteFile(lab.TopologyPath, strings.NewReplacer(
		"10.91.0.1}", "10.91.0.1, floating_gateways: [{network: public, addresses: [203.0.113.3]}]}",
		"networks:\n", "networks:\n  - {name: vrrp, type: vxlan, vni: 2}\n",
		"{direction: ingress}", "{direction: ingress, remote_group: open}, {direction: ingress, protocol: tcp}",
		"    node: node1\n", "    distributed: true\n    ha: {nodes: [node1], network: vrrp}\n"+
			"    vpn_connections: [{name: office, peer_address: 203.0.113.99, peer_subnets: [10.9.0.0/24], psk: key}]\n",
	).Replace(topology)))
	const options = lab.StateDir + "/features.ini"
	labtest.Must(t, node.WriteFile(options, "[DEFAULT]\nha_conntrackd_enabled = true\nha_vrrp_advert_int = 1\n"+
		"[securitygroup]\nfirewall_driver = iptables_hybrid\n"))
	follow := []string{"--topology", lab.TopologyPath, "--config-file", options}

	expectFailure(t, l2.start(t, node, "CAP_NET_RAW", follow...).Process, "l2-agent lacks CAP_NET_RAW")
	l2.start(t, node, "", follow...).run(t, "^STATUS=in sync$")
	router := l3.start(t, node, "", follow...)
	stopL3 := router.run(t)
	becomesPrimary := func() error {
		status, err := node.RoutingStatus(t.Context())
		if err == nil && (!status.Sync.InSync || len(status.Routers) != 1 || status.Routers[0].HAState != model.HAPrimary) {
			return fmt.Errorf("%+v", status)
		}
		return err
	}
	labtest.For(t).AwaitThat("the router is the primary", becomesPrimary)
	s.expectTraffic(s.Outside, floatingIP, false)
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(node.Namespace, "iptables-save"), "--match-set"))

	daemons := func() string {
		return labtest.For(t).Shell(node.Namespace, "pgrep -l 'keepalived|conntrackd' || true; pgrep -lx -r RSD 'starter|charon' || true")
	}
	labtest.For(t).AwaitThat("conntrackd and strongSwan run", func() error {
		return labtest.Matches(daemons(), "^(\\d+ keepalived\n)*\\d+ conntrackd\n(\\d+ keepalived\n)*\\d+ starter\n\\d+ charon\n$")
	})
	// charon has its port and its policies, and can read its keys again although it has dropped most capabilities.
	labtest.Must(t, labtest.Contains(labtest.For(t).Shell(node.Namespace,
		`ip netns exec snat-r1 sh -c 'ss -Huln; ip xfrm policy'; stat -c '%U %a' $1/ipsec/r1/etc/ipsec.secrets`, stateDir),
		"0.0.0.0:500 ", "dst 10.9.0.0/24", "root 600"))
	before := daemons()
	stopL3()
	router = l3.start(t, node, "", follow...)
	router.run(t)
	labtest.For(t).AwaitThat("the router is still the primary", becomesPrimary)
	if after := daemons(); after != before {
		t.Errorf("the daemons were %q, and are %q after a restart", before, after)
	}

	withoutRouter, _, _ := strings.Cut(topology, "routers:")
	labtest.Must(t, node.WriteFile(lab.TopologyPath, withoutRouter))
	labtest.Must(t, router.Signal(syscall.SIGHUP))
	labtest.For(t).AwaitThat("the router and its daemons have gone", func() error {
		return labtest.Matches(labtest.For(t).Shell(node.Namespace, "ls /run/netns")+daemons(), "^$")
	})
}

// With other files than the agent's, the command could look under another pin path, and would find nothing to do.
func TestTheHandOverAfterAStopReadsTheAgentsFiles(t *testing.T) {
	u := readUnit(t, admin.L2)
	want := strings.Fields(strings.Replace(u["ExecStart"], " l2-agent ", " fastpath hand-over ", 1))
	if got := strings.Fields(u["ExecStopPost"]); !slices.Equal(got, want) {
		t.Errorf("ExecStopPost is %q, want %q", got, want)
	}
}

func TestManualListsTheCapabilitiesOfTheUnits(t *testing.T) {
	manual := readFile(t, "../../docs/guide/install.md")
	for agent, row := range map[admin.Agent]string{admin.L2: "L2", admin.L3: "L3", admin.DHCP: "DHCP", admin.Metadata: "Metadata", admin.Metering: "Metering"} {
		u := readUnit(t, agent)
		if u["CapabilityBoundingSet"] != u["AmbientCapabilities"] || strings.Count(manual, "\n| "+row+" | `CAP_") != len(u.capabilities()) {
			t.Errorf("%s: the unit's two sets and the manual differ", agent)
		}
		for _, capability := range u.capabilities() {
			labtest.Must(t, labtest.Matches(manual, `\n\| `+row+" \\| `"+capability+"`"))
		}
	}
}
