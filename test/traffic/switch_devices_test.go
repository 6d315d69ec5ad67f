//go:build e2e

package traffic_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestSwitchSettingsOfDevices(t *testing.T) {
	s := newSwitchLab(t, lab.Options{Config: "[agent]\nextensions = fdb\n[fdb]\nshared_physical_device_mappings = external:" + lab.ExternalNIC})
	s.step("tx-steering", (*switchLab).txSteering)
	s.step("the NIC's FDB", (*switchLab).sharedNIC)
}

func (s *switchLab) txSteering() {
	device := s.VM("a").Device
	s.Exec("ovs-vsctl", "set", "Interface", device, "other_config:operator=kept")
	s.Topology.Release = model.Release2023_2
	for _, c := range [][2]string{{"hash", "{operator=kept, tx-steering=hash}"}, {"thread", "{operator=kept, tx-steering=thread}"}, {"", "{operator=kept}"}} {
		s.Topology.Port("a").TxSteering = model.TxSteering(c[0])
		s.Reapply()
		s.Must(labtest.Equal(s.Exec("ovs-vsctl", "get", "Interface", device, "other_config"), c[1]))
	}
}

func (s *switchLab) sharedNIC() {
	const foreign, flat, vlan, moved = "fa:16:3e:00:00:99", "fa:16:3e:00:01:01", "fa:16:3e:00:02:01", "fa:16:3e:00:02:09"
	expect := func(want ...string) {
		s.Helper()
		s.Await(func() error {
			got := regexp.MustCompile(`fa:16:3e\S+`).FindAllString(s.Exec("bridge", "fdb", "show", "dev", lab.ExternalNIC), -1)
			slices.Sort(got)
			return labtest.Equal(strings.Join(got, " "), strings.Join(want, " "))
		})
	}
	s.Exec("bridge", "fdb", "add", foreign, "dev", lab.ExternalNIC)
	expect(foreign, flat, vlan)
	s.Edit(func(f *topology.File) { f.Port("vlan1").MAC = labtest.Value(model.ParseMAC(moved))(s) })
	expect(foreign, flat, moved)

	// While no agent runs, one port goes and the other's entry is lost.
	s.Must(s.Here.L2.Stop(s.Deadline()))
	s.Must(s.Unplug(s.Deadline(), "flat1"))
	s.Exec("bridge", "fdb", "del", moved, "dev", lab.ExternalNIC)
	s.Must(s.Here.L2.Start(s.Deadline()))
	expect(foreign, moved)
	s.Await(func() error {
		return labtest.Equal(strings.Count(s.Exec("ovs-vsctl", "br-get-external-id", lab.IntegrationBridge), "shunt-fdb:"), 1)
	})
}
