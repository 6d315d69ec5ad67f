package loader

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
)

func TestTheLossOfAnyPinIsNoticed(t *testing.T) {
	settings := newSettings(t)
	f := load(t, settings, XDP)
	pins, err := os.ReadDir(settings.PinPath)
	must(t, err)
	if len(pins) == 0 {
		t.Fatal("nothing is pinned")
	}
	for _, pin := range pins {
		must(t, f.CheckPins())
		path := filepath.Join(settings.PinPath, pin.Name())
		must(t, os.Rename(path, path+"_aside"))
		if f.CheckPins() == nil {
			t.Errorf("the loss of %s is not noticed", pin.Name())
		}
		must(t, os.Rename(path+"_aside", path))
	}
}

func TestMapsAreReplacedAlthoughTheKillSwitchIsGone(t *testing.T) {
	settings, device := newSettings(t), newDevice(t)
	must(t, load(t, settings, XDP).Attach(device, PortRole))
	must(t, os.Remove(filepath.Join(settings.PinPath, bpf.ShuntMapKillSwitch)))
	settings.MaxFlows *= 2
	must(t, load(t, settings, XDP).CheckPins())
	wantBare(t, device)
}

func TestARestartVerifiesOnlyNewPrograms(t *testing.T) {
	settings := newSettings(t)
	confirm := func(hook Hook) ebpf.ProgramID {
		f := load(t, settings, hook)
		for _, name := range hook.programs() {
			if f.collection.Programs[name] == nil {
				t.Fatalf("%s is not loaded", name)
			}
		}
		id, err := programID(f.collection.Programs[bpf.ShuntProgShuntConfirm])
		must(t, err)
		return id
	}
	first := confirm(XDP)
	if confirm(XDP) != first || confirm(TC) != first {
		t.Error("a program was loaded again")
	}
	for _, name := range append([]string{bpf.ShuntMapBuild}, marks...) {
		must(t, removePin(settings.PinPath, name))
	}
	if confirm(XDP) == first {
		t.Error("a program has outlasted its maps")
	}
}

func TestUnloadLeavesAnotherProgramsFolderAlone(t *testing.T) {
	pinPath := newSettings(t).PinPath
	must(t, os.Mkdir(pinPath, 0o700))
	foreign, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	must(t, err)
	defer foreign.Close()
	must(t, foreign.Pin(filepath.Join(pinPath, bpf.ShuntMapCounters)))
	must(t, Unload(pinPath))
	if !hasPin(pinPath, bpf.ShuntMapCounters) {
		t.Fatal("a map that only shares a name with ours has been unpinned")
	}
}

func TestUnloadRemovesAnotherBuildsPinsButNoneOfASharedFolder(t *testing.T) {
	own := newSettings(t)
	shared := own
	shared.PinPath = filepath.Dir(own.PinPath)
	for settings, left := range map[model.FastPathSettings]int{own: 0, shared: 1} {
		must(t, makePinPath(settings.PinPath))
		before, err := os.ReadDir(settings.PinPath)
		must(t, err)
		load(t, settings, XDP)
		unknown, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 4, MaxEntries: 1})
		must(t, err)
		must(t, errors.Join(unknown.Pin(filepath.Join(settings.PinPath, "unknown")), unknown.Close()))
		must(t, Unload(settings.PinPath))
		after, err := os.ReadDir(settings.PinPath)
		must(t, err)
		if len(after) != len(before)+left || hasPin(settings.PinPath, "unknown") != (left > 0) {
			t.Errorf("%s had %v, and is left with %v", settings.PinPath, before, after)
		}
	}
}

func TestTheObjectIsHashedOnlyOnce(t *testing.T) {
	before, object := bpf.Digest(), embeddedObject
	embeddedObject = nil
	defer func() { embeddedObject = object }()
	if bpf.Digest() != before {
		t.Fatal("a second look at the build has read the object again")
	}
}
