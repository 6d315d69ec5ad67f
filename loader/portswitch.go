package loader

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/bpf"
)

// SetPort switches acceleration of one port, and returns when the L2 agent has followed.
//
// Switching a port on while the whole fast path is off starts a roll-out: the fast path comes on, but only for the
// ports that are switched on in this way.
func SetPort(ctx context.Context, pinPath string, id model.PortID, on bool) error {
	if _, err := checkBuild(pinPath); err != nil {
		return err
	}
	var key bpf.ShuntPortId
	if copy(key.Text[:], id) < len(id) {
		return fmt.Errorf("the port id %s is too long", id)
	}
	ports, err := openPinned(pinPath, bpf.ShuntMapPortSwitches)
	if err != nil {
		return err
	}
	defer ports.Close()
	asked, err := changeKillSwitch(pinPath, func(state *KillSwitch) error {
		state.OnlyChosen = state.OnlyChosen || on && state.Mode != On
		return ports.Put(key, on)
	})
	if err == nil {
		err = awaitAgent(ctx, pinPath, asked)
	}
	if err != nil || !on || asked.Mode == On {
		return err
	}

	// Only now has the agent taken the other ports from the maps.
	asked, err = changeKillSwitch(pinPath, func(state *KillSwitch) error {
		if !state.OnlyChosen {
			return errors.New("the kill switch was worked in the meantime")
		}
		detached := state.Mode == Detached
		state.Mode = On
		if detached {
			return markStreamsStale(pinPath)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return awaitAgent(ctx, pinPath, asked)
}

func awaitAgent(ctx context.Context, pinPath string, asked KillSwitch) error {
	m, err := openPinned(pinPath, bpf.ShuntMapNode)
	if err != nil {
		return err
	}
	defer m.Close()
	for poll := time.Tick(20 * time.Millisecond); ; {
		var node bpf.ShuntNode
		if err := m.Lookup(only, &node); err != nil || node.ChangesFollowed >= asked.Changes {
			return err
		}
		select {
		case <-poll:
		case <-ctx.Done():
			return fmt.Errorf("the choice is stored, but the L2 agent has not followed it yet: %w", ctx.Err())
		}
	}
}

// PortSwitches returns the ports that were switched on or off one by one.
func (f *FastPath) PortSwitches() (map[model.PortID]bool, error) {
	return readPortSwitches(f.collection.Maps[bpf.ShuntMapPortSwitches])
}

// ReadSwitches returns the pinned kill switch, and the ports that were switched one by one. It needs no agent.
func ReadSwitches(pinPath string) (KillSwitch, map[model.PortID]bool, error) {
	whole, err := openPinned(pinPath, bpf.ShuntMapKillSwitch)
	if err != nil {
		return KillSwitch{}, nil, err
	}
	defer whole.Close()
	ports, err := openPinned(pinPath, bpf.ShuntMapPortSwitches)
	if err != nil {
		return KillSwitch{}, nil, err
	}
	defer ports.Close()
	killSwitch, errWhole := readKillSwitch(whole)
	switches, errPorts := readPortSwitches(ports)
	return killSwitch, switches, errors.Join(errWhole, errPorts)
}

func readPortSwitches(m *ebpf.Map) (map[model.PortID]bool, error) {
	switches := map[model.PortID]bool{}
	var key bpf.ShuntPortId
	var on bool
	entries := m.Iterate()
	for entries.Next(&key, &on) {
		switches[model.PortID(unix.ByteSliceToString(key.Text[:]))] = on
	}
	if err := entries.Err(); err != nil {
		return nil, fmt.Errorf("read the map %s: %w", bpf.ShuntMapPortSwitches, err)
	}
	return switches, nil
}

// Followed tells a waiting SetPort that the maps reflect this state of the switches.
func (s *Switch) Followed(state KillSwitch) error {
	if s.fastPath.node.ChangesFollowed == state.Changes {
		return nil
	}
	s.fastPath.node.ChangesFollowed = state.Changes
	return s.fastPath.writeNode()
}
