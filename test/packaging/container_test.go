//go:build e2e

package packaging

import (
	"errors"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/test/container"
)

// The capabilities that the agents have in their containers.
const (
	l2Mask = 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_BPF | 1<<unix.CAP_PERFMON
	l3Mask = 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW |
		1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_KILL
)

func (s *freshNodes) startContainer(node *lab.Node, spec container.Spec) *container.Container {
	s.Helper()
	return container.Start(s, node.Host, spec, "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath)
}

func TestAgentsWorkInTheContainersOfTheRecipes(t *testing.T) {
	t.Parallel()
	for name, recipe := range map[string]func(testing.TB) (l2, l3 container.Spec){
		"kolla-ansible": container.Kolla, "OpenStack-Helm": container.Helm,
	} {
		t.Run(name, func(t *testing.T) {
			s := newFreshNodes(t)
			node := s.nodes[0]
			l2Spec, l3Spec := recipe(t)
			s.startContainer(s.nodes[1], l2Spec)
			l2, l3 := s.startContainer(node, l2Spec), s.startContainer(node, l3Spec)
			s.expectAcceleration()

			for _, process := range []struct {
				in   *container.Container
				name string
				mask uint64
			}{{l2, "neutron-openvsw", l2Mask}, {l3, "neutron-l3-agen", l3Mask}, {l3, "haproxy", 0}} {
				status, err := process.in.Exec(t.Context(), "root", "sh", "-c", `cat /proc/$(pgrep -x "$0")/status`, process.name)
				labtest.Must(t, errors.Join(err, hasCapabilities(t, node.Host, status, process.mask)))
			}

			// The router and the fast path outlast the containers.
			namespace := func() string { return labtest.For(t).Shell(node.Namespace, "stat -c '%d %i' /run/netns/qrouter-r1") }
			before := namespace()
			l2.Kill()
			l3.Kill()
			labtest.For(t).AwaitThat("the containers have gone", func() error {
				return labtest.Matches(labtest.For(t).Shell(node.Namespace, "pgrep -l 'neutron-|haproxy' || true"), "^$")
			})
			s.expectTraffic(s.Outside, floatingIP, false)
			s.startContainer(node, l2Spec)
			s.startContainer(node, l3Spec)
			s.expectAcceleration()
			if after := namespace(); after != before {
				t.Errorf("the router's namespace was %q and is %q", before, after)
			}
		})
	}
}

func TestMissingMountIsNamed(t *testing.T) {
	t.Parallel()
	s := newFreshNodes(t)
	node := s.nodes[0]
	without := func(spec container.Spec, mount string) container.Spec {
		spec.Mounts = slices.DeleteFunc(slices.Clone(spec.Mounts), func(m string) bool { return m == mount })
		return spec
	}
	l2, l3 := container.Kolla(t)
	_, readOnlyL3 := container.Helm(t)
	expectFailure(t, s.startContainer(node, without(l2, "/run/openvswitch")).Process, "mount the host's /run/openvswitch")
	expectFailure(t, s.startContainer(node, without(l3, "/run/netns")).Process, "mount the host's /run/netns")
	expectFailure(t, s.startContainer(node, without(readOnlyL3, "/run/shunt")).Process, "/run/shunt: read-only file system")
	l3.User = "neutron"
	expectFailure(t, s.startContainer(node, l3).Process, "start the container as root")

	for _, node := range s.nodes {
		s.startContainer(node, without(l2, "/sys/fs/bpf"))
	}
	labtest.For(t).AwaitThat("status says why nothing is accelerated", func() error {
		status, err := node.SwitchStatus(t.Context())
		return errors.Join(err, labtest.Matches(status.FastPath.Reason, "/sys/fs/bpf/shunt is not on a BPF file system"))
	})
	s.expectTraffic(s.vms[1].Namespace, s.vms[0].IPv4(), false)
}
