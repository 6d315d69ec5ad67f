package loader

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/bpf"
	"shunt/maps"
)

// attached asks the kernel which programs a device runs, by whichever mechanism.
func attached(t *testing.T, device maps.Ifindex) (ids []ebpf.ProgramID) {
	t.Helper()
	found, err := netlink.LinkByIndex(int(device))
	must(t, err)
	if xdp := found.Attrs().Xdp; xdp != nil && xdp.Attached {
		ids = append(ids, ebpf.ProgramID(xdp.ProgId))
	}
	for at, attachType := range map[point]ebpf.AttachType{tcIngress: ebpf.AttachTCXIngress, tcEgress: ebpf.AttachTCXEgress} {
		// A kernel without tcx refuses the query, and has no such programs.
		if result, err := link.QueryPrograms(link.QueryOptions{Target: int(device), Attach: attachType}); err == nil {
			for _, program := range result.Programs {
				ids = append(ids, program.ID)
			}
		}
		ours, _, err := filtersAt(device, at)
		must(t, err)
		if ours != nil {
			ids = append(ids, ebpf.ProgramID(ours.Id))
		}
	}
	slices.Sort(ids)
	return ids
}

func wantPort(t *testing.T, f *FastPath, device maps.Ifindex) {
	t.Helper()
	var want []ebpf.ProgramID
	for _, name := range []string{f.hook.programs()[0], bpf.ShuntProgShuntConfirm} {
		id, err := programID(f.collection.Programs[name])
		must(t, err)
		want = append(want, id)
	}
	slices.Sort(want)
	if got := attached(t, device); !slices.Equal(got, want) {
		t.Fatalf("device %d runs programs %v, want %v", device, got, want)
	}
}

func wantBare(t *testing.T, device maps.Ifindex) {
	t.Helper()
	if ids := attached(t, device); ids != nil {
		t.Fatalf("device %d still runs programs %v", device, ids)
	}
	_, err := FreeIngress(device)
	must(t, err)
	qdiscs, err := netlink.QdiscList(deviceAt(device))
	must(t, err)
	if slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "clsact" }) {
		t.Fatalf("device %d still has a clsact qdisc", device)
	}
}

func TestAttachmentsOutliveAndFollowTheAgent(t *testing.T) {
	for name, noTCX := range map[string]bool{"preferred": false, "clsact": true} {
		t.Run(name, func(t *testing.T) {
			forEachHook(t, func(t *testing.T, hook Hook) {
				settings := newSettings(t)
				kept, stale, unplugged := newDevice(t), newDevice(t), newDevice(t)
				first := load(t, settings, hook)
				first.noTCX = noTCX
				for _, device := range []maps.Ifindex{kept, kept, stale, unplugged} {
					must(t, first.Attach(device, PortRole))
					wantPort(t, first, device)
				}
				first.Close()
				if len(attached(t, kept)) != 2 {
					t.Fatal("the programs went with their agent")
				}

				must(t, unpinVerified(settings.PinPath))
				second := load(t, settings, hook)
				second.noTCX = noTCX
				must(t, second.Attach(kept, PortRole))
				must(t, netlink.LinkDel(deviceAt(unplugged)))
				must(t, second.Detach(unplugged))
				must(t, second.DetachAllBut(func(device maps.Ifindex) bool { return device == kept }))
				wantPort(t, second, kept)
				wantBare(t, stale)

				must(t, SetMode(settings.PinPath, Detached))
				wantBare(t, kept)
				must(t, second.Attach(kept, PortRole))
				wantPort(t, second, kept)
			})
		})
	}
}

func TestADeviceWithAForeignFilterIsRefused(t *testing.T) {
	f, device := load(t, newSettings(t), TC), newDevice(t)
	must(t, netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: int(device), Parent: netlink.HANDLE_INGRESS}}))
	// OVS adds its qdisc first and its policer then.
	if freed, err := FreeIngress(device); freed || err != nil {
		t.Fatalf("freed another's empty qdisc: %t, %v", freed, err)
	}
	must(t, netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: int(device), Parent: netlink.MakeHandle(0xffff, 0), Priority: 49, Protocol: unix.ETH_P_ALL},
		ClassId:     netlink.MakeHandle(1, 1),
	}))
	if err := f.Attach(device, PortRole); !errors.Is(err, ErrForeignFilter) {
		t.Fatalf("got %v, want ErrForeignFilter", err)
	}
	must(t, f.Detach(device))
	if freed, err := FreeIngress(device); freed || err != nil {
		t.Fatalf("freed %t, %v", freed, err)
	}
	if _, foreign, err := filtersAt(device, tcIngress); err != nil || foreign == 0 {
		t.Fatalf("the other filter is gone (%v)", err)
	}
}

func TestLeasesLastThroughARestartUntilReset(t *testing.T) {
	r := newRig(t, TC)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	r.fastPath.Close()
	r.fastPath = load(t, r.settings, TC)
	r.hits(r.red1, localUDP, r.red2, localUDP)
	_, err := r.fastPath.Reset()
	must(t, err)
	r.misses(r.red1, localUDP, "unknown_input")
}

func TestMapsThatDoNotFitAreReplacedButTheKillSwitchStays(t *testing.T) {
	for name, outdate := range map[string]func(*rig){
		"another build": func(r *rig) {
			must(r.t, r.fastPath.collection.Maps[bpf.ShuntMapBuild].Put(only, bpf.ShuntBuild{Digest: [32]byte{1}}))
		},
		"another size":  func(r *rig) { r.settings.MaxFlows *= 2 },
		"a missing map": func(r *rig) { must(r.t, os.Remove(filepath.Join(r.settings.PinPath, bpf.ShuntMapNotes))) },
	} {
		t.Run(name, func(t *testing.T) {
			r, device := newRig(t, XDP), newDevice(t)
			r.establish(r.red1, localUDP, r.red2, localUDP)
			must(t, r.fastPath.Attach(device, PortRole))
			must(t, SetMode(r.settings.PinPath, Off))
			outdate(r)
			r.fastPath = load(t, r.settings, XDP)
			wantBare(t, device)
			if r.counters().Hits != 0 {
				t.Fatal("the old maps are still in use")
			}
			r.misses(r.red1, localUDP, "switched_off")
		})
	}
}

func TestAPinPathOutsideABPFFileSystemIsNamed(t *testing.T) {
	settings := newSettings(t)
	settings.PinPath = filepath.Join(t.TempDir(), "shunt")
	if _, err := Load(settings, TC); err == nil || !strings.Contains(err.Error(), settings.PinPath+" is not on a BPF file system") {
		t.Fatalf("got %v", err)
	}
	must(t, Unload(settings.PinPath))
	if err := SetMode(settings.PinPath, Off); !errors.Is(err, ErrNotLoaded) {
		t.Fatalf("got %v, want ErrNotLoaded", err)
	}
}
