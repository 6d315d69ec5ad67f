// Package config reads the stock agents' configuration files by oslo.config's rules, and turns them into settings.
//
// As in oslo.config, an option that nobody asks for is ignored, so the files may be shared with other services.
package config

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Source is one --config-file or --config-dir.
type Source struct {
	Path string
	// Dir says that Path is a folder, whose *.conf files are read in order of name.
	Dir bool
}

// Config is a set of configuration files. Its methods check and return one group of settings each.
type Config struct {
	// files holds the last file first, because that one wins.
	files       []layer
	commandLine layer
	hostname    string
	// defaults replace those of the catalog, where they depend on the node or its topology.
	defaults map[key]string
	// tunnelAddress is the one that a topology gives the node.
	tunnelAddress netip.Addr
	warnings      []string
}

// Load reads the sources in order. A later one overrides an earlier one.
func Load(sources []Source) (*Config, error) {
	hostname, err := os.Hostname()
	if err != nil {
		return nil, fmt.Errorf("find the default of [DEFAULT] host: %w", err)
	}
	c := &Config{commandLine: layer{}, hostname: hostname}
	c.defaults = map[key]string{{defaultSection, "host"}: hostname, {rabbit, "hostname"}: hostname}
	if dir := os.Getenv("OVS_RUNDIR"); dir != "" {
		c.defaults[key{"shunt", "ovs_run_dir"}] = literal(dir)
	}
	for _, source := range sources {
		paths, err := source.files()
		if err != nil {
			return nil, fmt.Errorf("read --config-dir: %w", err)
		}
		for _, path := range paths {
			text, err := readStart(path, maxFileSize+1)
			if err != nil {
				return nil, fmt.Errorf("read the configuration: %w", err)
			}
			options, err := parseINI(path, string(text))
			if err != nil {
				return nil, err
			}
			c.files = slices.Insert(c.files, 0, options)
		}
	}
	return c, nil
}

func readStart(path string, size int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, size))
}

func (s Source) files() ([]string, error) {
	path := s.Path
	// The shell leaves the tilde in --config-file=~/x alone.
	if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(path, "~/") {
		path = filepath.Join(home, path[1:])
	}
	if !s.Dir {
		return []string{path}, nil
	}
	entries, err := os.ReadDir(path)
	var paths []string
	for _, entry := range entries {
		if name := entry.Name(); strings.HasSuffix(name, ".conf") && !strings.HasPrefix(name, ".") {
			paths = append(paths, filepath.Join(path, name))
		}
	}
	return paths, err
}

// WithDefaults puts in front of sources what the stock agent called program would read unasked: the default files if
// no file is given, and the default folders if no folder is.
func WithDefaults(sources []Source, program string) []Source {
	folders := []string{"/etc/neutron", "/etc"}
	if home, err := os.UserHomeDir(); err == nil {
		folders = slices.Insert(folders, 0, filepath.Join(home, ".neutron"), home)
	}
	var defaults []Source
	add := func(dir bool, names ...string) {
		if slices.ContainsFunc(sources, func(s Source) bool { return s.Dir == dir }) {
			return
		}
		for _, name := range names {
			for _, folder := range folders {
				if _, err := os.Stat(filepath.Join(folder, name)); err == nil {
					defaults = append(defaults, Source{filepath.Join(folder, name), dir})
					break
				}
			}
		}
	}
	add(false, "neutron.conf", program+".conf")
	add(true, "neutron.conf.d", program+".conf.d")
	return append(defaults, sources...)
}

// Override sets an option from a command-line flag, which wins over the environment and the files.
func (c *Config) Override(section, name, text string) {
	c.commandLine[key{sectionName(section), name}] = value{text, "command line"}
}

// ActAs says which stock agent's place is taken, since queues are named after it.
func (c *Config) ActAs(program string) { c.defaults[key{rabbit, "processname"}] = program }

// Warnings names what is set but has no effect, among the settings that have been asked for so far.
func (c *Config) Warnings() []string { return slices.Clone(c.warnings) }

// lookup finds an option, under its deprecated names too. The last file that has it under any name wins, unless
// the option is repeatable.
func (c *Config) lookup(option key) (value, bool) {
	if found, ok := c.commandLine[option]; ok {
		return found, true
	}
	variable := strings.ToUpper("OS_" + option.section + "__" + option.name)
	if text, ok := os.LookupEnv(variable); ok {
		return value{text, "environment variable " + variable}, true
	}
	var all value
	for _, file := range c.files {
		for _, name := range append([]key{option}, deprecatedNames[option]...) {
			if found, ok := file[name]; ok && !isRepeatable(option) {
				return found, true
			} else if ok {
				all = value{found.text + "," + all.text, cmp.Or(all.origin, found.origin)}
			}
		}
	}
	return all, all.origin != ""
}

// fallback returns the default of an option, if it is one of the catalog.
func (c *Config) fallback(option key) (string, bool) {
	if text, ok := c.defaults[option]; ok {
		return text, true
	}
	d, ok := definitions[option]
	return strings.TrimPrefix(d.fallback, none), ok
}
