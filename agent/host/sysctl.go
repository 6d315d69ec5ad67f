package host

import (
	"shunt/agent/linux/sysctl"
	"shunt/agent/router"
)

func (p *pass) setSysctls(sysctls []router.Sysctl) error {
	if len(sysctls) == 0 {
		return nil
	}
	return p.ns.Do(func() error {
		for _, setting := range sysctls {
			changed, err := sysctl.Set(setting.Path, setting.Value)
			if err != nil {
				return err
			}
			p.Changed = p.Changed || changed
		}
		return nil
	})
}
