package model

import (
	"slices"
	"strings"
	"time"
)

// Service is a kind of daemon. It is also the name of the program.
type Service string

// Daemon is a program that detaches itself, and outlives the agent that has started it.
type Daemon struct {
	Service Service
	// Owner is the id of the router or network that it serves.
	Owner               string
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
	// Grace, if set, shortens the time between SIGTERM and SIGKILL.
	Grace time.Duration
	// AnyOrder says that the order of the configuration's lines is not worth a reload.
	AnyOrder bool
	// Optional begins the lines whose lack or whose values are not worth one.
	Optional []string
	// Cosmetic has the characters whose lack is not worth one either.
	Cosmetic string
}

// Matches reports whether a daemon that runs with config, whoever has written that, can be left alone.
func (d Daemon) Matches(config string) bool {
	return slices.Equal(d.directives(config), d.directives(d.Config))
}

func (d Daemon) directives(config string) (lines []string) {
	for _, character := range d.Cosmetic {
		config = strings.ReplaceAll(config, string(character), "")
	}
	for line := range strings.Lines(config) {
		line = strings.Join(strings.Fields(line), " ")
		if line != "" && !slices.ContainsFunc(d.Optional, func(start string) bool { return strings.HasPrefix(line, start) }) {
			lines = append(lines, line)
		}
	}
	if d.AnyOrder {
		slices.Sort(lines)
	}
	return lines
}
