//go:build e2e && !guest

package traffic_test

import (
	"encoding/base64"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	vpnFiles = lab.StateDir + "/ipsec/"
	vpnKey   = "open\nsesame"
	// vpnHost is the outside's address behind its default route. The connection covers it, but nobody answers as its peer.
	vpnHost = "198.18.0.1"
)

// This needs no ESP in the kernel. TestKernelVPN has the tunnels.
func TestVPNWithoutItsPeer(t *testing.T) {
	r := newHALab(t, true)
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	for _, step := range []struct {
		name string
		run  func(*routerLab)
	}{
		{"a new connection stops what it covers, and nothing else", (*routerLab).newVPN},
		{"the key is shown nowhere", (*routerLab).hiddenVPNKey},
		{"the daemon is adopted, and nothing leaks while it is dead", (*routerLab).deadStrongSwan},
		{"the daemon follows the primary and the gateway", (*routerLab).movingStrongSwan},
		{"nothing is left of a deleted connection", (*routerLab).deletedVPN},
	} {
		r.Stage(step.name, func(sub labtest.Cluster) { step.run(&routerLab{cloud: cloud{sub}}) })
	}
}

func (r *routerLab) newVPN() {
	primary, backup := r.elected()
	open := []*labtest.Probe{
		primary.accelerated(r.reaches("remote", "tcp", vpnHost, "outside", "203.0.113.2")),
		primary.accelerated(r.reaches("exposed", "tcp", vpnHost, "outside", "203.0.113.12")),
	}
	r.router().VPNConnections = []topology.VPNConnection{{
		Name: "office", PeerAddress: netip.MustParseAddr("203.0.113.99"), PSK: vpnKey,
		PeerSubnets: []topology.Prefix{{Prefix: netip.MustParsePrefix("198.18.0.0/24")}},
	}}
	r.Reapply()
	wire := r.Eavesdrop(r.Lab, lab.ExternalNIC)
	for _, conn := range open {
		r.Must(labtest.Equal(conn.RoundTrip("confidential\n", routerSilence) != nil, true))
	}
	r.blocked("remote", vpnHost)
	other := primary.accelerated(r.reaches("remote", "tcp", "203.0.113.1", "outside", "203.0.113.2"))
	r.Must(other.RoundTrip("public\n", labtest.Patience))
	r.Await(func() error { return labtest.Equal(wire.Count([]byte("public")) > 0, true) })
	r.Must(labtest.Equal(wire.Count([]byte("confidential")), 0))

	primary.awaitVPNStatus("r1", "office", model.VPNDown)
	r.expectText("the primary's policies", primary.inside("ip", "xfrm", "policy"), true, "src 10.2.0.0/24 dst 198.18.0.0/24")
	r.Must(labtest.Equal(len(backup.strongSwan()), 0))
	r.Must(labtest.Equal(backup.RouterStatus("r1").VPNConnections[0].Reason, "this node is not the router's primary"))
}

func (r *routerLab) hiddenVPNKey() {
	primary, _ := r.elected()
	encoded := base64.StdEncoding.EncodeToString([]byte(vpnKey))
	r.Must(labtest.Equal(primary.Exec("stat", "-c", "%a", vpnFiles+"r1/etc/ipsec.secrets"), "600"))
	r.expectText("the file of keys", primary.Exec("cat", vpnFiles+"r1/etc/ipsec.secrets"), true, encoded)
	shown := func(script string) string {
		text, _ := r.Try(primary.Here.Namespace, "sh", "-c", script, labtest.Binary(r), lab.ConfigPath, lab.TopologyPath)
		r.expectText(script, text, false, "sesame", encoded)
		return text
	}
	r.expectText("status", shown(`$0 status; $0 status --json`), true, "VPN CONNECTION", "198.18.0.0/24", `"vpn_connections"`)
	r.expectText("the dry run", shown(`$0 check --agent l3-agent --diff --config-file $1 --topology $2`), false, "-m policy", "daemon strongswan", "VPN connection office")
	r.expectText("the dry run of a new key", shown(`sed s/esame/esame2/ $2 >$2.new; $0 check --agent l3-agent --diff --config-file $1 --topology $2.new`),
		true, "strongSwan is installed", "VPN connection office")
	r.expectText("the bundle", shown(`$0 bundle --config-file $1 --topology $2 -o $2.tgz >/dev/null; tar -xzOf $2.tgz`), true, model.Redacted, "203.0.113.99")
	r.expectText("the log", primary.Here.L3.Process.Log(), false, "sesame", encoded)
}

func (r *routerLab) deadStrongSwan() {
	primary, _ := r.elected()
	pids := primary.strongSwan()
	primary.restart(func() {})
	if now := primary.strongSwan(); len(now) != 2 || !slices.Equal(now, pids) {
		r.Fatalf("strongSwan was %q, and is %q after the agent's restart", pids, now)
	}
	primary.restart(func() {
		primary.Exec("sh", "-c", "kill -KILL $0", strings.Join(pids, " "))
		primary.inside("ip", "xfrm", "policy", "flush")
		r.reaches("remote", "tcp", "203.0.113.1", "outside", "203.0.113.2")
		r.blocked("remote", vpnHost)
	})
	primary.awaitNewStrongSwan(pids)
	pids = primary.strongSwan()
	primary.Exec("sh", "-c", "kill -KILL $0", pids[1])
	primary.awaitNewStrongSwan(pids)
}

func (r *routerLab) movingStrongSwan() {
	primary, backup := r.elected()
	primary.Exec("sh", "-c", "kill $0", strings.Fields(primary.keepalived("r1"))[0])
	backup.awaitNewStrongSwan(nil)
	primary.awaitNoStrongSwan("qrouter-r1")
	r.reaches("remote", "tcp", "203.0.113.1", "outside", "203.0.113.2")
	r.blocked("remote", vpnHost)

	pids, router := backup.strongSwan(), r.router()
	router.Node, router.HA, router.Distributed = backup.Here.Name, nil, true
	r.Reapply()
	backup.awaitNewStrongSwan(pids)
	r.expectText("the SNAT namespace's policies", backup.in("snat-r1", "ip", "xfrm", "policy"), true, "dst 198.18.0.0/24")
	r.Must(labtest.Equal(backup.inside("ip", "xfrm", "policy"), ""))
	r.reaches("remote", "tcp", "203.0.113.1", "outside", "203.0.113.2")
	r.blocked("remote", vpnHost)
}

func (r *routerLab) deletedVPN() {
	r.router().VPNConnections = nil
	r.Reapply()
	node := r.on(r.router().Node)
	// A reboot leaves the keys of a router that has gone meanwhile.
	node.restart(func() { r.Must(node.Here.WriteFile(vpnFiles+"gone/etc/ipsec.secrets", "")) })
	node.awaitNoStrongSwan("snat-r1")
	r.reaches("remote", "tcp", vpnHost, "outside", "203.0.113.2")
}

func (r *routerLab) awaitNoStrongSwan(namespace string) {
	r.Helper()
	const leftovers = `ls $0; pgrep -lx -r RSD 'starter|charon'; ip xfrm policy; ip xfrm state; (ip rule; ip route show table all) | grep ' 220'; true`
	r.Await(func() error { return labtest.Equal(r.in(namespace, "sh", "-c", leftovers, vpnFiles), "") })
}

// strongSwan returns the processes in the pidfiles of r1's starter and charon, in that order.
func (r *routerLab) strongSwan() (pids []string) {
	for _, name := range []string{"starter.charon.pid", "charon.pid"} {
		text, _ := os.ReadFile(r.Here.Path(vpnFiles + "r1/var/run/" + name))
		if pid := strings.TrimSpace(string(text)); pid != "" {
			pids = append(pids, pid)
		}
	}
	return pids
}

// awaitNewStrongSwan waits until both processes of r1 have been replaced, and have their connections.
func (r *routerLab) awaitNewStrongSwan(old []string) {
	r.Helper()
	r.Await(func() error {
		if now := r.strongSwan(); len(now) != 2 || slices.ContainsFunc(now, func(pid string) bool { return slices.Contains(old, pid) }) {
			return fmt.Errorf("strongSwan was %q, and is %q", old, now)
		}
		return nil
	})
	r.Must(r.Sync(r.Deadline()))
}
