//go:build e2e && stock

package neutron

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// bootScript boots a copy of this system in the node's network, with Debian's units of the stock agents. Open vSwitch
// stays the lab's, since Debian's unit wants the kernel's module. The arguments are more options for systemd-nspawn.
const bootScript = `
cd ` + lab.StateDir + `
mkdir upper work root
mount -n -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
sed 's|` + lab.StateDir + `|/var/lib/neutron|' ` + controller.CommonConfigPath + ` >root/etc/neutron/neutron.conf
tee root/etc/neutron/l3_agent.ini root/etc/neutron/plugins/ml2/openvswitch_agent.ini <` + agentConfigPath + ` >/dev/null
rm -rf root/etc/systemd/system/*.wants
for link in root/etc/rc?.d/S*; do mv "$link" "${link%/*}/K${link##*/S}"; done
systemctl --root=root enable neutron-openvswitch-agent neutron-l3-agent
systemctl --root=root --force mask mysql mariadb rabbitmq-server openvswitch-switch console-getty
systemd-machine-id-setup --root=root

mount -n -t cgroup2 cgroup2 /sys/fs/cgroup
group=$(mktemp -d -p /sys/fs/cgroup shunt-lab.XXXXXX)
trap 'find "$group" -depth -type d -delete' EXIT
sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$group" \
	env SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network \
	systemd-nspawn --boot --directory=root --machine="$(hostname)" --register=no --keep-unit --console=pipe \
	--link-journal=no --timezone=off --network-namespace-path=/proc/1/ns/net --capability=all --system-call-filter=bpf \
	--bind=/run/openvswitch --bind=/sys/fs/bpf "$@"
`

// machine is a node on which systemd runs the agents.
type machine struct {
	site
	*node
	// environment lets Go build there.
	environment []string
}

func (s site) bootSystemd(n *node) machine {
	s.Helper()
	paths := strings.Fields(string(labtest.Value(exec.Command("go", "env", "GOROOT", "GOMODCACHE", "GOCACHE").Output())(s)))
	m := machine{s, n, []string{
		"PATH=" + paths[0] + "/bin:/usr/sbin:/usr/bin", "GOMODCACHE=" + paths[1], "GOCACHE=" + paths[2], "GOPROXY=off",
		"HOME=/root", "VERSION=v1.0.0",
	}}
	boot := labtest.Value(n.Start("systemd", "unshare", "--cgroup", "--mount", "sh", "-ec", bootScript, "boot",
		"--bind-ro="+labtest.Value(filepath.Abs("../.."))(s)+":/src", "--tmpfs=/src/bin",
		"--bind-ro="+paths[0], "--bind-ro="+paths[1], "--bind="+paths[2]))(s)
	n.running[stockL2], n.running[stockL3] = boot, boot
	s.ShowLogOnFailure(boot)
	s.Cleanup(func() {
		if s.Failed() {
			log, _ := m.try("journalctl --no-pager --lines=80; tail --lines=20 /var/log/neutron/*")
			s.Log(log)
		}
		s.Try(n.Namespace, "sh", "-c", "kill -KILL $(pgrep -x -o systemd)")
		labtest.Value(boot.Wait(s.Deadline()))(s)
	})
	s.AwaitThat("systemd has started the stock agents", func() error {
		states, _ := m.try("systemctl is-active neutron-openvswitch-agent neutron-l3-agent")
		return cmp.Or(boot.Exited(), labtest.Equal(states, "active\nactive\n"))
	})
	return m
}

// try runs commands as root in the source tree, and stops at the first that fails.
func (m machine) try(commands string) (output string, succeeded bool) {
	m.Helper()
	enter := []string{"sh", "-c", `exec nsenter --target "$(pgrep -x -o systemd)" --mount --pid --uts --ipc --root env -C /src "$@"`, "enter"}
	return m.Try(m.Namespace, append(append(enter, m.environment...), "bash", "-ec", commands)...)
}

// follow runs the commands under a heading of the manual's first steps.
func (m machine) follow(heading string) {
	m.Helper()
	m.Log(heading)
	_, section, _ := strings.Cut(string(labtest.Value(os.ReadFile("../../docs/guide/first-steps.md"))(m)), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1)
	if blocks == nil {
		m.Fatal("the page has no commands under that heading")
	}
	for _, block := range blocks {
		if output, succeeded := m.try(block[1]); !succeeded {
			m.Fatalf("%s\n%s", block[1], output)
		}
	}
}

// awaitStatus does what the page asks for between its steps.
func (m machine) awaitStatus(wantHits bool) {
	m.Helper()
	m.AwaitThat("shunt status shows both agents at work", func() error {
		output, succeeded := m.try("shunt status --json")
		if !succeeded {
			return errors.New(output)
		}
		var status struct {
			admin.SwitchStatus
			L3 admin.RoutingStatus `json:"l3"`
		}
		m.Must(json.Unmarshal([]byte(output), &status))
		if !status.Sync.InSync || !status.L3.Sync.InSync || len(status.L3.Routers) != 1 ||
			wantHits != (status.FastPath.Hits > 0) || wantHits != (status.L3.Routers[0].Hits > 0) {
			return fmt.Errorf("it is %s", output)
		}
		return nil
	})
}

func TestTheFirstStepsUnderSystemd(t *testing.T) {
	o := takeover{site: newSite(t)}
	o.gateway, o.compute = o.addNodeWith(withL2Population+withMetadataProxy), o.addNode(true)
	o.start(o.compute, stockL2)
	m := o.bootSystemd(o.gateway)
	m.follow("1. Install")
	o.populate()
	connections := &traffic{site: o.site}
	o.connect(connections)
	daemons := o.daemons()
	pings, pingers := o.startPings()

	m.follow("2. Check the node")
	m.follow("3. Start Shunt")
	m.awaitStatus(false)
	m.follow("4. Turn the fast path on")
	o.connect(connections)
	m.awaitStatus(true)
	pings.end("pings on the way to Shunt")
	o.Must(labtest.Equal(o.daemons(), daemons))

	pings = o.watchRollback(pingers)
	m.follow("Move it back")
	o.awaitStockFlows(o.gateway)
	// Only the stock L3 agent can have added this floating IP.
	o.reach(o.Outside, probeAddress(o.addFloatingIP(o.near.id).ip), o.near.id, lab.OutsideAddress.Addr())
	o.connect(connections)
	pings.end("pings on the way back")
	connections.end("exchanges over TCP")
	states, _ := m.try("systemctl is-active shunt-l2-agent shunt-l3-agent neutron-openvswitch-agent neutron-l3-agent")
	o.Must(labtest.Equal(states, "inactive\ninactive\nactive\nactive\n"))
	m.moveServices()
}
