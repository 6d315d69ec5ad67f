package host

import (
	"fmt"
	"os"
	"strings"

	"shunt/agent/router"
)

func (p *pass) setSysctls(sysctls []router.Sysctl) error {
	if len(sysctls) == 0 {
		return nil
	}
	return p.ns.do(func() error {
		for _, sysctl := range sysctls {
			changed, err := setSysctl(sysctl)
			if err != nil {
				return err
			}
			p.Changed = p.Changed || changed
		}
		return nil
	})
}

// setSysctl writes only a value that differs, because some writes act even so: one to IPv6's forwarding deletes the
// routes that were learnt from advertisements.
func setSysctl(sysctl router.Sysctl) (changed bool, err error) {
	value, err := readSysctl(sysctl.Path)
	if err != nil || value == sysctl.Value {
		return false, err
	}
	if err := os.WriteFile("/proc/sys/"+sysctl.Path, []byte(sysctl.Value), 0); err != nil {
		return false, fmt.Errorf("set a sysctl: %w", err)
	}
	return true, nil
}

func readSysctl(path string) (string, error) {
	value, err := os.ReadFile("/proc/sys/" + path)
	if err != nil {
		return "", fmt.Errorf("read a sysctl: %w", err)
	}
	return strings.TrimSpace(string(value)), nil
}
