package loader

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"shunt/bpf"
	"shunt/maps"
)

// Mode is the position of the kill switch. It lives in a pinned map, so it works without an agent and outlasts one.
type Mode bpf.ShuntMode

// The positions of the kill switch.
const (
	On = Mode(bpf.ShuntModeMODE_ON)
	// Off has the programs pass every packet to OVS.
	Off = Mode(bpf.ShuntModeMODE_OFF)
	// Detached is Off with the programs taken from their devices, where the agent then leaves them.
	Detached = Mode(bpf.ShuntModeMODE_DETACHED)
)

// KillSwitch is the state of the kill switch.
type KillSwitch struct {
	Mode Mode
	// Changes grows whenever the switch, or that of a port, is worked.
	Changes uint32
	// OnlyChosen says that ports are off unless they were switched on one by one.
	OnlyChosen bool
	_          [3]byte
}

// Reason says why the fast path is not on, or is empty.
func (m Mode) Reason() string {
	switch m {
	case On:
		return ""
	case Detached:
		return `detached by "shunt fastpath detach"`
	default:
		return `switched off by "shunt fastpath off"`
	}
}

func readMode(m *ebpf.Map) (Mode, error) {
	state, err := readKillSwitch(m)
	return state.Mode, err
}

func readKillSwitch(m *ebpf.Map) (KillSwitch, error) {
	var state KillSwitch
	if err := m.Lookup(only, &state); err != nil {
		return KillSwitch{Mode: Off}, fmt.Errorf("read the kill switch: %w", err)
	}
	return state, nil
}

// SetMode moves the kill switch, and forgets which ports were switched one by one. Packets obey Off and Detached as
// soon as it returns, and conntrack then has every connection.
func SetMode(pinPath string, mode Mode) error {
	if _, err := changeKillSwitch(pinPath, func(state *KillSwitch) error {
		if state.Mode == Detached && mode != Detached {
			if err := markStreamsStale(pinPath); err != nil {
				return err
			}
		}
		state.Mode, state.OnlyChosen = mode, false
		return emptyPinned(pinPath, bpf.ShuntMapPortSwitches)
	}); err != nil || mode == On {
		return err
	}
	if err := HandOverAll(pinPath); err != nil || mode != Detached {
		return err
	}
	detachErr := detachAll(pinPath)
	_, policersErr := ReturnPolicers(pinPath, nil, func(maps.Ifindex) bool { return false })
	return errors.Join(detachErr, policersErr, detachFromRouters(pinPath))
}

// changeKillSwitch returns the new state. A lock on the pin path keeps two commands from undoing each other.
func changeKillSwitch(pinPath string, change func(*KillSwitch) error) (state KillSwitch, err error) {
	m, err := openPinned(pinPath, bpf.ShuntMapKillSwitch)
	if err != nil {
		return state, err
	}
	defer m.Close()
	lock, err := lockPins(pinPath)
	if err != nil {
		return state, err
	}
	defer lock.Close()
	if state, err = readKillSwitch(m); err != nil {
		return state, err
	}
	if err := change(&state); err != nil {
		return state, err
	}
	state.Changes++
	if err := m.Put(only, state); err != nil {
		return state, fmt.Errorf("move the kill switch: %w", err)
	}
	return state, nil
}

// lockPins waits for the lock on the pin path, which ends when the file is closed.
func lockPins(pinPath string) (*os.File, error) {
	folder, err := os.Open(pinPath)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX); err != nil {
		folder.Close()
		return nil, fmt.Errorf("lock %s: %w", pinPath, err)
	}
	return folder, nil
}

func emptyPinned(pinPath, name string) error {
	m, err := openPinned(pinPath, name)
	if errors.Is(err, ErrNotLoaded) {
		return nil
	}
	if err != nil {
		return err
	}
	defer m.Close()
	return empty(m)
}
