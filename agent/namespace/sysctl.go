package namespace

import (
	"path"
	"slices"

	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
)

// CompareSysctls takes all for different unless the namespace or device that they belong to exists.
func (p *Pass) CompareSysctls(exists bool, want []model.Sysctl, defaults []string) error {
	differing := want
	if exists && len(want)+len(defaults) > 0 {
		var err error
		if want, differing, err = p.readSysctls(want, defaults); err != nil {
			return err
		}
	}
	var changes []model.Change
	for _, setting := range differing {
		changes = append(changes, model.Change{Action: model.Alter, Kind: "sysctl", Text: setting.Path + " = " + setting.Value})
	}
	if len(changes) == 0 {
		return nil
	}
	// One write can change other settings, so all are looked at again.
	p.Step(func() error {
		return p.NS.Do(func() error {
			for _, setting := range want {
				if _, err := sysctl.Set(setting.Path, setting.Value); err != nil {
					return err
				}
			}
			return nil
		})
	}, changes...)
	return nil
}

// readSysctls returns the settings together with the defaults' values, and those of both that the namespace lacks.
func (p *Pass) readSysctls(settings []model.Sysctl, defaults []string) (want, differing []model.Sysctl, err error) {
	// A new namespace takes conf/all from the node's, and a new device takes its own from conf/default.
	inherited := map[string]string{}
	for _, name := range defaults {
		if path.Base(path.Dir(name)) == "all" {
			if inherited[name], err = sysctl.Get(name); err != nil {
				return nil, nil, err
			}
		}
	}
	want = slices.Clone(settings)
	err = p.NS.Do(func() (err error) {
		for _, name := range defaults {
			if inherited[name] == "" {
				if inherited[name], err = sysctl.Get(path.Join(name, "../../default", path.Base(name))); err != nil {
					return err
				}
			}
			want = append(want, model.Sysctl{Path: name, Value: inherited[name]})
		}
		for _, setting := range want {
			// One that cannot be read differs. It may come with a larger MTU, and otherwise the write says why not.
			if value, _ := sysctl.Get(setting.Path); value != setting.Value {
				differing = append(differing, setting)
			}
		}
		return nil
	})
	return want, differing, err
}
