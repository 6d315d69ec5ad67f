//go:build e2e

package container

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// The stock names of the agents.
const (
	L2       = "neutron-openvswitch-agent"
	L3       = "neutron-l3-agent"
	DHCP     = "neutron-dhcp-agent"
	Metadata = "neutron-metadata-agent"
)

// packaging is where the suites under test find the recipes.
const packaging = "../../packaging"

// Spec is what a deployment tool and Shunt's recipe for it give one container.
type Spec struct {
	Program string
	// Mounts are folders of the host, each at the same place in the container.
	Mounts []string
	// Config is the INI text that the recipe adds.
	Config   string
	ReadOnly bool
	// User starts the container and runs its probes.
	User string
}

func read(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(packaging, name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func readYAML(t testing.TB, name string, into any) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(read(t, name)), into); err != nil {
		t.Fatalf("%s: %v", name, err)
	}
}

// instruction returns the arguments of an instruction in the Dockerfile.
func instruction(t testing.TB, keyword string) string {
	t.Helper()
	_, rest, found := strings.Cut(read(t, "container/Dockerfile"), "\n"+keyword+" ")
	if !found {
		t.Fatalf("the Dockerfile has no %s", keyword)
	}
	arguments, _, _ := strings.Cut(rest, "\n")
	return arguments
}

// Kolla returns the containers that kolla-ansible would run with the recipe.
func Kolla(t testing.TB) (l2, l3 Spec) {
	t.Helper()
	l2, l3 = kollaSpec(t, L2, "/run/openvswitch"), kollaSpec(t, L3, "/run/netns")
	l2.Config, l3.Config = read(t, "kolla-ansible/config/neutron/openvswitch_agent.ini"), read(t, "kolla-ansible/config/neutron/l3_agent.ini")
	return l2, l3
}

// KollaServices is Kolla for the other two agents.
func KollaServices(t testing.TB) (dhcp, metadata Spec) {
	t.Helper()
	return kollaSpec(t, DHCP, "/run/netns"), kollaSpec(t, Metadata)
}

func kollaSpec(t testing.TB, program string, stockMounts ...string) Spec {
	t.Helper()
	var globals map[string]yaml.Node
	readYAML(t, "kolla-ansible/globals.yml", &globals)
	var volumes []string
	list := globals[strings.ReplaceAll(program, "-", "_")+"_extra_volumes"]
	if err := list.Decode(&volumes); err != nil {
		t.Fatal(err)
	}
	s := Spec{Program: program, Mounts: stockMounts, User: instruction(t, "USER")}
	for _, volume := range volumes {
		source, target, _ := strings.Cut(volume, ":")
		if source != target {
			t.Fatalf("the volume %s moves its folder", volume)
		}
		s.Mounts = append(s.Mounts, source)
	}
	return s
}

type sections map[string]map[string]string

func (s sections) String() string {
	var text strings.Builder
	for section, options := range s {
		for name, value := range options {
			fmt.Fprintf(&text, "[%s]\n%s = %s\n", section, name, value)
		}
	}
	return text.String()
}

// Helm returns the containers that OpenStack-Helm would run with the recipe.
func Helm(t testing.TB) (l2, l3 Spec) {
	t.Helper()
	return helmSpec(t, L2, "neutron_ovs_agent", "/run"), helmSpec(t, L3, "neutron_l3_agent", "/run/netns")
}

// HelmServices is Helm for the other two agents.
func HelmServices(t testing.TB) (dhcp, metadata Spec) {
	t.Helper()
	return helmSpec(t, DHCP, "neutron_dhcp_agent", "/run/netns"), helmSpec(t, Metadata, "neutron_metadata_agent")
}

func helmSpec(t testing.TB, program, pod string, stockMounts ...string) Spec {
	t.Helper()
	var values struct {
		Pod struct {
			Security map[string]struct {
				Container map[string]struct {
					User string `yaml:"runAsUser"`
				}
			} `yaml:"security_context"`
			Mounts map[string]map[string]struct {
				Mounts []struct {
					Name string
					Path string `yaml:"mountPath"`
				} `yaml:"volumeMounts"`
				Volumes []struct {
					Name string
					Host struct{ Path string } `yaml:"hostPath"`
				}
			}
		}
		Conf struct{ Neutron sections }
	}
	readYAML(t, "openstack-helm/values.yaml", &values)
	s := Spec{Program: program, Mounts: stockMounts, Config: values.Conf.Neutron.String(), ReadOnly: true, User: "neutron"}
	if values.Pod.Security[pod].Container[pod].User == "0" {
		s.User = "root"
	}
	container := values.Pod.Mounts[pod][pod]
	for i, mount := range container.Mounts {
		if volume := container.Volumes[i]; volume.Name != mount.Name || volume.Host.Path != mount.Path {
			t.Fatalf("the mount %+v does not match the volume %+v", mount, volume)
		}
		s.Mounts = append(s.Mounts, mount.Path)
	}
	return s
}
