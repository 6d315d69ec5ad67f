package lab

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// Programs are those that clusters run, each with the Debian package that has it.
type Programs map[string]string

// AddFor adds what a cluster with that topology and firewall runs. Its routers must have neither HA nor IPv6.
func (p Programs) AddFor(file *topology.File, firewall model.Firewall) {
	add := func(debianPackage string, names ...string) {
		for _, name := range names {
			p[name] = debianPackage
		}
	}
	add("mount", "mount")
	add("openvswitch-switch", "ovsdb-tool", "ovsdb-server", "ovs-vswitchd", "ovs-vsctl", "ovs-ofctl", "ovs-appctl")
	// Every node has an L3 agent, which does not start without these.
	add("iptables", "iptables-save", "iptables-restore", "ip6tables-save", "ip6tables-restore")
	if len(file.Routers) > 0 {
		add("haproxy", "haproxy")
	}
	if firewall == model.HybridFirewall {
		add("kmod", "modprobe")
	}
}

// Require names all of the programs that a lab would not find.
func (p Programs) Require() error {
	var missing, packages []string
	for _, name := range slices.Sorted(maps.Keys(p)) {
		if !slices.ContainsFunc(filepath.SplitList(searchPath()), func(folder string) bool {
			_, err := exec.LookPath(filepath.Join(folder, name))
			return err == nil
		}) {
			missing, packages = append(missing, name), append(packages, p[name])
		}
	}
	if missing == nil {
		return nil
	}
	slices.Sort(packages)
	return fmt.Errorf("these programs are missing: %s; on Debian, run: apt install %s",
		strings.Join(missing, ", "), strings.Join(slices.Compact(packages), " "))
}

// searchPath adds the folders that an ordinary user's PATH lacks.
func searchPath() string {
	return strings.TrimPrefix(os.Getenv("PATH")+":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", ":")
}
