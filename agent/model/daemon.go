package model

import (
	"slices"
	"strings"
)

// Service is a kind of daemon. It is also the name of the program.
type Service string

// Daemon is a program that detaches itself, and outlives the agent that has started it.
type Daemon struct {
	Service             Service
	ConfigFile, PIDFile string
	// Marker is in the command line of this daemon, and of no other.
	Marker string
	// Config is empty if the daemon is not to run.
	Config string
	Args   []string
	// Secret says that Config holds a password.
	Secret bool
	// NoReload says that a new configuration takes a restart, not SIGHUP. Abrupt has it stopped by SIGKILL alone.
	NoReload, Abrupt bool
	// AnyOrder says that the order of the configuration's lines is not worth a reload, and then neither is the lack of
	// the line Optional.
	AnyOrder bool
	Optional string
}

// Matches reports whether a daemon that runs with config, whoever has written that, can be left alone.
func (d Daemon) Matches(config string) bool {
	return slices.Equal(d.directives(config), d.directives(d.Config))
}

func (d Daemon) directives(config string) []string {
	if !d.AnyOrder {
		return strings.Fields(config)
	}
	var lines []string
	for line := range strings.Lines(config) {
		if line = strings.TrimSpace(line); line != "" && line != d.Optional {
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	return lines
}
