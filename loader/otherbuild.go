package loader

import (
	"errors"
	"fmt"

	"shunt/bpf"
)

// SuspendOtherBuild ends the routed leases of another build's programs, if those are pinned. An L3 agent that is
// upgraded before the L2 agent cannot revoke them one by one, since it does not know the layouts. It relies on one
// thing that every build keeps: the routers' generations are an array in which zeros mean suspended.
func SuspendOtherBuild(pinPath string) error {
	if _, err := checkBuild(pinPath); !errors.Is(err, errOtherBuild) {
		return nil
	}
	generations, err := openPinned(pinPath, bpf.ShuntMapRouterGenerations)
	if err != nil {
		return err
	}
	defer generations.Close()
	zeros := make([]byte, generations.ValueSize())
	for slot := range generations.MaxEntries() {
		if err := generations.Put(slot, zeros); err != nil {
			return fmt.Errorf("write the map %s: %w", bpf.ShuntMapRouterGenerations, err)
		}
	}
	return nil
}
