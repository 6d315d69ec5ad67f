// Package sysctl reads and writes kernel settings by their paths below /proc/sys. Those below net/ belong to the
// calling thread's network namespace.
package sysctl

import (
	"fmt"
	"os"
	"strings"

	"shunt/agent/model"
)

// Get returns a setting's value.
func Get(path string) (string, error) {
	value, err := os.ReadFile("/proc/sys/" + path)
	if err != nil {
		return "", fmt.Errorf("read a sysctl: %w", err)
	}
	return strings.TrimSpace(string(value)), nil
}

// Set writes only a value that differs, because some writes act even so: one to IPv6's forwarding deletes the routes
// that were learnt from advertisements.
func Set(path, value string) (changed bool, err error) {
	have, err := Get(path)
	if err != nil || have == value {
		return false, err
	}
	if err := os.WriteFile("/proc/sys/"+path, []byte(value), 0); err != nil {
		return false, fmt.Errorf("set a sysctl: %w", err)
	}
	return true, nil
}

// Families returns the IP versions that a new device gets.
func Families() []model.Family {
	if disabled, err := Get("net/ipv6/conf/default/disable_ipv6"); err == nil && disabled == "0" {
		return []model.Family{model.IPv4, model.IPv6}
	}
	return []model.Family{model.IPv4}
}
