package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"shunt/bpf"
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
	// Detachments grows whenever the programs are detached.
	Detachments uint32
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

// SetMode moves the kill switch. Packets obey it as soon as it returns.
func SetMode(pinPath string, mode Mode) error {
	m, err := openPinned(pinPath, bpf.ShuntMapKillSwitch)
	if err != nil {
		return err
	}
	defer m.Close()
	state, err := readKillSwitch(m)
	if err != nil {
		return err
	}
	if mode == On && state.Mode != On {
		if err := forgetResets(pinPath); err != nil {
			return err
		}
	}
	if state.Mode = mode; mode == Detached {
		state.Detachments++
	}
	if err := m.Put(only, state); err != nil {
		return fmt.Errorf("move the kill switch: %w", err)
	}
	if mode == Detached {
		return detachAll(pinPath)
	}
	return nil
}

// forgetResets drops the records that the programs could not withdraw while they saw no packets.
func forgetResets(pinPath string) error {
	m, err := openPinned(pinPath, bpf.ShuntMapResets)
	if errors.Is(err, ErrNotLoaded) {
		return nil
	}
	if err != nil {
		return err
	}
	defer m.Close()
	return empty(m)
}
