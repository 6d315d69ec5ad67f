//go:build e2e && soak && !guest

package traffic_test

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/lab"
)

// belongings prints what the agents have put on a node, without the counters, cookies and ids that a repair changes.
// Its argument is the pin path.
const belongings = `
for bridge in $(ovs-vsctl list-br); do
	ovs-ofctl -O OpenFlow14 --no-stats dump-flows $bridge | grep -v hard_timeout | sed 's/cookie=[0-9a-fx]*,//' | sort
done
ovs-vsctl --format=csv --columns=name,tag list Port | sort
for tool in iptables ip6tables; do
	for table in raw filter; do $tool -t $table -S | sort; done
	for table in mangle nat filter; do ip netns exec qrouter-r1 $tool -t $table -S | sort; done
done
find "$0" | sort
ip -oneline link | awk '/xdp/ {print $2}'
for device in $(ls /sys/class/net); do tc filter show dev $device egress | grep -o shunt | sed "s/^/$device /"; done`

// TestSoakDeletionsComeBackInTime holds agents with their default settings to the bound, by the clock.
func TestSoakDeletionsComeBackInTime(t *testing.T) {
	for _, firewall := range []model.Firewall{model.OVSFirewall, model.HybridFirewall} {
		t.Run(string(firewall), func(t *testing.T) {
			r := newRouterLab(t, lab.Options{Accelerate: true, L2Population: true, Firewall: firewall})
			r.Must(r.AwaitFastPath(r.Deadline(), true))
			r.openTunnel("near", "far")
			r.openTunnel("far", "near")
			r.step("flows, a tag, rules and hooks", func(r *routerLab) {
				r.comesBack(fmt.Sprintf(`
					for bridge in br-int br-tun; do ovs-ofctl del-flows $bridge; done
					ovs-vsctl clear Port %s tag
					iptables -F
					ip netns exec qrouter-r1 iptables -t nat -F
					rm "$0"/links/*
					for device in $(tc qdisc show | awk '$2 == "clsact" {print $5}'); do tc qdisc del dev $device clsact; done`,
					r.VM("near").SwitchPort()))
			})
			if firewall == model.OVSFirewall {
				r.step("the folder of the links", func(r *routerLab) { r.comesBack(`rm -r "$0"/links`) })
				r.step("the kill switch", func(r *routerLab) { r.comesBack(`rm "$0"/kill_switch`) })
				r.step("every pin", func(r *routerLab) { r.comesBack(`rm -r "$0"`) })
			}
		})
	}
}

// comesBack runs a script on node1, and requires that all is as before within the bound.
func (r *routerLab) comesBack(deletion string) {
	look := func() []string {
		// Whatever a failing command would have printed is missed in the comparison.
		text, _ := r.Here.Run(r.Deadline(), "sh", "-c", belongings, model.DefaultPinPath)
		return strings.Split(text, "\n")
	}
	signal := func(signal syscall.Signal) {
		r.Must(r.Here.L2.Process.Signal(signal))
		r.Must(r.Here.L3.Process.Signal(signal))
	}
	before := look()
	// Stopped agents cannot repair anything before the loss has been seen.
	signal(syscall.SIGSTOP)
	r.Exec("sh", "-ec", deletion, model.DefaultPinPath)
	if cmp.Equal(before, look()) {
		r.Error("the deletion does not show")
	}
	signal(syscall.SIGCONT)

	start := time.Now()
	ctx, cancel := context.WithTimeout(r.Context(), model.RepairBound)
	defer cancel()
	r.Must(lab.Await(ctx, func() error {
		if difference := cmp.Diff(before, look()); difference != "" {
			return fmt.Errorf("node1 is not as before (-) but as now (+):\n%s", difference)
		}
		return nil
	}))
	r.Logf("back after %s", time.Since(start).Round(100*time.Millisecond))
	r.Must(r.Sync(r.Deadline()))
	r.everyPathWorks()
	r.switched()
	r.accelerated(r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1"))
}
