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

// ReadMode returns the position of the kill switch.
func ReadMode(pinPath string) (Mode, error) {
	m, err := openPinned(pinPath, bpf.ShuntMapMode)
	if err != nil {
		return Off, err
	}
	defer m.Close()
	return readMode(m)
}

func readMode(m *ebpf.Map) (Mode, error) {
	var mode Mode
	if err := m.Lookup(only, &mode); err != nil {
		return Off, fmt.Errorf("read the kill switch: %w", err)
	}
	return mode, nil
}

// SetMode moves the kill switch. Packets obey it as soon as it returns.
func SetMode(pinPath string, mode Mode) error {
	m, err := openPinned(pinPath, bpf.ShuntMapMode)
	if err != nil {
		return err
	}
	defer m.Close()
	before, err := readMode(m)
	if err != nil {
		return err
	}
	if mode == On && before != On {
		if err := forgetResets(pinPath); err != nil {
			return err
		}
	}
	if err := m.Put(only, mode); err != nil {
		return fmt.Errorf("move the kill switch: %w", err)
	}
	if mode == Detached {
		return detachAllBut(pinPath, nil)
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
