package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"shunt/bpf"
)

// ErrNotLoaded says that the pin path holds no fast path.
var ErrNotLoaded = errors.New("no fast path is loaded")

// errOtherBuild says that the pinned maps were made by a build of Shunt whose layouts may differ.
var errOtherBuild = errors.New("the pinned maps belong to another build of Shunt")

// only is the key of the maps that hold a single value.
const only uint32 = 0

// CheckPinPath fails unless the folder is on a BPF file system, or would be if it were made.
func CheckPinPath(pinPath string) error {
	existing := pinPath
	var stat unix.Statfs_t
	err := unix.Statfs(existing, &stat)
	for errors.Is(err, fs.ErrNotExist) && existing != filepath.Dir(existing) {
		existing = filepath.Dir(existing)
		err = unix.Statfs(existing, &stat)
	}
	if err != nil {
		return fmt.Errorf("examine the pin path %s: %w", pinPath, err)
	}
	if uint32(stat.Type) != unix.BPF_FS_MAGIC {
		return fmt.Errorf("the pin path %s is not on a BPF file system; mount one (mount -t bpf bpf /sys/fs/bpf) or change [fastpath] pin_path", pinPath)
	}
	return nil
}

func makePinPath(pinPath string) error {
	if err := CheckPinPath(pinPath); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(pinPath, linksFolder), 0o700); err != nil {
		return fmt.Errorf("create the pin path: %w", err)
	}
	return nil
}

func openPinned(pinPath, name string) (*ebpf.Map, error) {
	m, err := ebpf.LoadPinnedMap(filepath.Join(pinPath, name), nil)
	if errors.Is(err, fs.ErrNotExist) || err != nil && outsideBPFFileSystem(pinPath) {
		return nil, fmt.Errorf("%w under %s", ErrNotLoaded, pinPath)
	}
	if err != nil {
		return nil, fmt.Errorf("open the pinned map %s: %w", filepath.Join(pinPath, name), err)
	}
	return m, nil
}

// checkBuild returns the id of the map "build" if this build made the pins. The id changes whenever they are replaced.
func checkBuild(pinPath string) (ebpf.MapID, error) {
	m, err := openPinned(pinPath, bpf.ShuntMapBuild)
	if err != nil {
		return 0, err
	}
	defer m.Close()
	var build bpf.ShuntBuild
	if err := m.Lookup(only, &build); err != nil {
		return 0, fmt.Errorf("read the map %s: %w", bpf.ShuntMapBuild, err)
	}
	if build == (bpf.ShuntBuild{}) { // The L2 agent is still loading.
		return 0, fmt.Errorf("%w under %s", ErrNotLoaded, pinPath)
	}
	if build != bpf.Digest() {
		return 0, errOtherBuild
	}
	info, err := m.Info()
	if err != nil {
		return 0, fmt.Errorf("examine the map %s: %w", bpf.ShuntMapBuild, err)
	}
	id, _ := info.ID()
	return id, nil
}

// checkEveryPin fails if a map has lost its pin, without which the L3 agent and the commands cannot reach it, or if
// a folder of pins has gone.
func (f *FastPath) checkEveryPin() error {
	for _, folder := range []string{linksFolder, verifiedFolder} {
		if _, err := os.Stat(filepath.Join(f.pinPath, folder)); err != nil {
			return fmt.Errorf("the pins have lost a folder: %w", err)
		}
	}
	for name := range f.collection.Maps {
		if _, err := os.Stat(filepath.Join(f.pinPath, name)); isPinned(name) && err != nil {
			return fmt.Errorf("the map %s has lost its pin: %w", name, err)
		}
	}
	return nil
}

// pinsFit reports whether every map of spec is pinned already, in a shape that its programs can use.
func pinsFit(pinPath string, spec *ebpf.CollectionSpec) bool {
	if _, err := checkBuild(pinPath); err != nil {
		return false
	}
	for name, want := range spec.Maps {
		if want.Pinning != ebpf.PinByName {
			continue
		}
		m, err := openPinned(pinPath, name)
		if err != nil {
			return false
		}
		err = want.Compatible(m)
		m.Close()
		if err != nil {
			return false
		}
	}
	return true
}

// Unload detaches the programs and removes the pins, another build's too. It keeps the kill switch if that was ever
// worked, so that an operator's choice outlasts an upgrade, and the metering agent's counters if it has any. Without a fast
// path under pinPath it does nothing.
func Unload(pinPath string) error {
	if outsideBPFFileSystem(pinPath) || !slices.ContainsFunc(marks, func(name string) bool { return hasPin(pinPath, name) }) {
		return nil
	}
	worked, err := killSwitchWorked(pinPath)
	if err != nil {
		return err
	}
	if err := HandOverAll(pinPath); err != nil && !errors.Is(err, errInRouters) { // Only the L3 agent may be able to help.
		return err
	}
	if err := errors.Join(detachAll(pinPath), unpinRouterLinks(pinPath), unpinVerified(pinPath)); err != nil {
		return err
	}
	pins, err := pinsUnder(pinPath)
	if err != nil {
		return err
	}
	// The L3 agent trusts the other maps while "build" is there, so that goes first. The marks go last, so that an
	// agent that is killed meanwhile leaves a folder that the next one recognises.
	names := []string{bpf.ShuntMapBuild}
	names = append(names, slices.DeleteFunc(pins, func(name string) bool { return slices.Contains(marks, name) })...)
	var errs []error
	for _, name := range append(names, marks...) {
		if operators := name == bpf.ShuntMapKillSwitch || name == bpf.ShuntMapPortSwitches; (!operators || !worked) && (name != bpf.ShuntMapMeterCounts || !hasMeterCounts(pinPath)) {
			errs = append(errs, removePin(pinPath, name))
		}
	}
	return errors.Join(errs...)
}

// pinsUnder lists the pins in a folder of ours, whichever build made them. The top of a BPF file system is every
// program's place to pin, so there it lists only this build's.
func pinsUnder(pinPath string) (names []string, err error) {
	const rootInode = 1
	var folder unix.Stat_t
	if unix.Stat(pinPath, &folder) == nil && folder.Ino == rootInode {
		names, err = mapNames()
		return slices.Clone(names), err
	}
	entries, err := os.ReadDir(pinPath)
	if err != nil {
		return nil, fmt.Errorf("list the pins: %w", err)
	}
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// mapNames returns the names of the maps that this build pins. Reading the object takes milliseconds.
var mapNames = sync.OnceValues(func() ([]string, error) {
	spec, err := bpf.LoadShunt()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(spec.Maps)), func(name string) bool { return !isPinned(name) }), nil
})

// marks are maps that every build has. Either shows that a folder is ours: pin_path may name one that is not.
var marks = []string{bpf.ShuntMapRouterGenerations, bpf.ShuntMapKillSwitch}

func hasPin(pinPath, name string) bool {
	_, err := os.Stat(filepath.Join(pinPath, name))
	return !errors.Is(err, fs.ErrNotExist)
}

func killSwitchWorked(pinPath string) (bool, error) {
	m, err := openPinned(pinPath, bpf.ShuntMapKillSwitch)
	if errors.Is(err, ErrNotLoaded) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer m.Close()
	state, err := readKillSwitch(m)
	return state.Changes > 0, err
}

// isPinned tells maps from the programs' constants, which live in sections such as .rodata.
func isPinned(name string) bool { return name[0] != '.' }

func outsideBPFFileSystem(path string) bool {
	var stat unix.Statfs_t
	err := unix.Statfs(path, &stat)
	return errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrNotExist) || err == nil && uint32(stat.Type) != unix.BPF_FS_MAGIC
}

func removePin(folder, name string) error {
	if err := os.Remove(filepath.Join(folder, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove a pin: %w", err)
	}
	return nil
}
