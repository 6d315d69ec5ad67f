package applier

import (
	"errors"
	"fmt"

	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/linux/ipset"
	"shunt/agent/model"
)

func dumpSets() (hybridfw.Sets, error) {
	var conn ipset.Conn
	defer conn.Close()
	sets, err := conn.Dump(func(name string) bool { return hybridfw.SetFamily(name) != 0 })
	if err != nil {
		return nil, fmt.Errorf("%w (enable_ipset = false does without them)", err)
	}
	return sets, nil
}

// growSets makes the sets and members that have lacks.
func growSets(have, want hybridfw.Sets) error {
	var conn ipset.Conn
	defer conn.Close()
	for name, members := range want {
		if _, exists := have[name]; !exists {
			if err := conn.Create(name, hybridfw.SetFamily(name)); err != nil {
				return err
			}
		}
		added, removed := hybridfw.DiffMembers(have[name], members)
		if len(have[name])+len(added) > model.MaxSetMembers {
			if err := conn.Delete(name, removed); err != nil {
				return err
			}
		}
		if err := conn.Add(name, added); err != nil {
			return err
		}
	}
	return nil
}

// shrinkSets removes the sets and members that want lacks. A set that someone else's rule names stays.
func shrinkSets(have, want hybridfw.Sets) error {
	var conn ipset.Conn
	defer conn.Close()
	for name, members := range have {
		var err error
		if kept, wanted := want[name]; wanted {
			_, removed := hybridfw.DiffMembers(members, kept)
			err = conn.Delete(name, removed)
		} else {
			err = conn.Destroy(name)
		}
		if err != nil && !errors.Is(err, ipset.ErrInUse) {
			return err
		}
	}
	return nil
}
