//go:build e2e && guest

package loader

import (
	"errors"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/maps"
)

// policeAsOVS adds the filter that OVS does, on whichever qdisc the device has.
func policeAsOVS(t *testing.T, device maps.Ifindex, priority uint16) {
	t.Helper()
	police := netlink.NewPoliceAction()
	police.Rate, police.Burst = 1<<20, 1<<16
	must(t, netlink.FilterAdd(&netlink.MatchAll{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: int(device), Parent: tcIngress.parent(), Priority: priority, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{police},
	}))
}

// wantPolicer checks a device's qdisc, of which "" is none, its stand-in, and how many other filters it has.
func wantPolicer(t *testing.T, device maps.Ifindex, kind string, policer model.Policer, others int) {
	t.Helper()
	qdiscs, err := listQdiscs(deviceAt(device))
	must(t, err)
	has := ""
	if i := slices.IndexFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Attrs().Parent == netlink.HANDLE_INGRESS }); i >= 0 {
		has = qdiscs[i].Type()
	}
	in, err := readIngress(device)
	must(t, err)
	if has != kind || len(in.others) != others || !in.Is(policer) && (in.standIn != nil || policer != model.Policer{}) {
		t.Fatalf("the device has the qdisc %q with %+v, want %q with %v and %d other filters", has, in, kind, policer, others)
	}
}

// This needs act_police, which the guest's kernel has and a build machine's may lack.
func testAPolicerMovesWithTheHooks(t *testing.T) {
	settings := newSettings(t)
	f, device := load(t, settings, TC), newDevice(t)
	f.noTCX = true
	slow, fast := model.NewPolicer(1000, 800), model.NewPolicer(model.MaxPolicedKbps, 8000)
	hook := func(policer model.Policer) error {
		return errors.Join(f.HoldPolicer(device, policer), f.Attach(device, PolicedPortRole))
	}
	giveBack := func(policer model.Policer) {
		t.Helper()
		must(t, f.Detach(device))
		_, err := ReturnPolicers(settings.PinPath, map[maps.Ifindex]model.Policer{device: policer}, func(maps.Ifindex) bool { return false })
		must(t, err)
	}

	must(t, netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: *clsactOn(device).Attrs()}))
	if err := f.HoldPolicer(device, slow); !errors.Is(err, ErrForeignFilter) {
		t.Fatalf("got %v while OVS is adding its policer", err)
	}
	policeAsOVS(t, device, ovsPolicerPriority)
	for _, policer := range []model.Policer{slow, slow, fast, {}, slow} {
		must(t, hook(policer))
		wantPolicer(t, device, "clsact", policer, 1)
	}
	must(t, SetMode(settings.PinPath, Detached))
	wantPolicer(t, device, "ingress", slow, 0)
	giveBack(model.Policer{})
	wantPolicer(t, device, "", model.Policer{}, 0)

	must(t, hook(slow))
	policeAsOVS(t, device, ovsPolicerPriority)
	if err := hook(slow); !errors.Is(err, ErrForeignFilter) {
		t.Fatalf("got %v with two policers", err)
	}
	giveBack(fast)
	wantPolicer(t, device, "ingress", fast, 0)

	must(t, hook(slow))
	policeAsOVS(t, device, 7)
	giveBack(fast)
	wantPolicer(t, device, "clsact", fast, 1)
}
