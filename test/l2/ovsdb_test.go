//go:build e2e

package l2_test

import (
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/lab"
)

func (n *node) openDB() *ovs.DB {
	n.Helper()
	db := ovs.NewDB(n.ovsSettings())
	n.Cleanup(db.Close)
	n.Must(db.Connect(n.Deadline()))
	return db
}

func TestPortsAreAddedAndDeleted(t *testing.T) {
	n := newNode(t)
	db := n.openDB()
	const id = model.PortID(`odd "id", with=signs`)
	spec := vswitch.PortSpec{
		Bridge: lab.ExternalBridge, Name: "qr-1", Type: "internal", MTU: 1400, Dead: true,
		ExternalIDs: vswitch.VIFExternalIDs(id, model.MAC{0xfa, 5: 1}),
	}
	for range 2 {
		n.Must(db.AddPort(n.Deadline(), spec))
		link, err := n.Link(spec.Name)
		n.Must(err)
		iface, _ := db.Interface(spec.Name)
		if iface.PortID() != id || iface.Bridge != spec.Bridge || iface.Port.Tag != model.DeadVLAN || iface.Port.Access ||
			iface.Index != link.Attrs().Index || link.Attrs().MTU != spec.MTU {
			t.Errorf("the port is %+v, and its device %+v", iface, link.Attrs())
		}
	}
	for range 2 {
		n.Must(db.DeletePort(n.Deadline(), spec.Name))
		if _, err := n.Link(spec.Name); err == nil {
			t.Error("the device is still there")
		}
	}

	for cause, spec := range map[string]vswitch.PortSpec{
		"bridge br-typo does not exist":        {Bridge: "br-typo", Name: "qr-2", Type: "internal"},
		"could not open network device absent": {Bridge: lab.ExternalBridge, Name: "absent"},
	} {
		if err := db.AddPort(n.Deadline(), spec); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got error %v, want %q", err, cause)
		}
	}
}

func TestViewFollowsTheDatabase(t *testing.T) {
	n := newNode(t)
	db := n.openDB()
	follow := func(want string, vsctl string) {
		t.Helper()
		db.TakeChanges()
		n.run(append([]string{"ovs-vsctl", "--no-wait"}, strings.Fields(vsctl)...)...)
		n.Await(func() error {
			if err := db.Connect(n.Deadline()); err != nil {
				return err
			}
			iface, _ := db.Interface(lab.ExternalNIC)
			bridge, _ := db.Bridge(lab.ExternalBridge)
			got := fmt.Sprintf("%s qos=%s rate=%d mirrors=%t", iface.Bridge, iface.Port.QoSType, iface.PolicingRate, bridge.Mirrors)
			if got != want {
				return fmt.Errorf("the view has %q, want %q", got, want)
			}
			return nil
		})
		if _, ok := db.TakeChanges().Interfaces[lab.ExternalNIC]; !ok {
			t.Errorf("%q was not reported as a change to the interface", vsctl)
		}
	}
	follow("br-ex qos=linux-noop rate=0 mirrors=false", "-- --id=@q create QoS type=linux-noop -- set Port ext qos=@q")
	follow("br-ex qos=other rate=0 mirrors=false", "set QoS ext type=other")
	n.Must(n.RestartOVSDB(n.Deadline()))
	follow("br-ex qos=other rate=500 mirrors=true",
		"set Interface ext ingress_policing_rate=500 -- --id=@m create Mirror name=m -- set Bridge br-ex mirrors=@m")
	follow("br-new qos= rate=0 mirrors=true", "del-port ext -- add-br br-new -- add-port br-new ext")
}

func TestManagerPortIsOpened(t *testing.T) {
	n := newNode(t)
	settings := n.ovsSettings()
	settings.Connection = "tcp:127.0.0.1:6641"
	for range 2 {
		db := ovs.NewDB(settings)
		n.Must(n.Do(func() error { return db.Connect(n.Deadline()) }))
		if _, ok := db.Bridge(lab.ExternalBridge); !ok {
			t.Error("the database was not loaded")
		}
		db.Close()
	}
	if got := n.run("ovs-vsctl", "get-manager"); got != "ptcp:6641:127.0.0.1" {
		t.Errorf("the managers are %q", got)
	}
}
