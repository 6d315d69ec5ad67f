package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"shunt/agent/config"
)

// A sourceFlag is --config-file or --config-dir. The two share one list, since their order on the command line counts.
type sourceFlag struct {
	sources *[]config.Source
	dir     bool
}

func (f sourceFlag) Set(path string) error {
	*f.sources = append(*f.sources, config.Source{Path: path, Dir: f.dir})
	return nil
}

func (sourceFlag) String() string { return "" }

// configFlags returns the flags that loadConfig reads. Each command needs its own.
func configFlags() []cli.Flag {
	sources := new([]config.Source)
	return []cli.Flag{
		&cli.GenericFlag{
			Name: "config-file", Value: sourceFlag{sources, false}, TakesFile: true,
			Usage: "read options from `FILE`; may be repeated, and later ones win",
		},
		&cli.GenericFlag{
			Name: "config-dir", Value: sourceFlag{sources, true}, TakesFile: true,
			Usage: "read options from the *.conf files in `DIR`; may be repeated",
		},
	}
}

func runDirFlag() cli.Flag {
	return &cli.StringFlag{Name: "run-dir", Usage: "the `DIR` of the status sockets; equals [shunt] run_dir"}
}

// flagOptions gives the option that each flag stands for.
var flagOptions = map[string]struct{ section, name string }{
	"accelerate":          {"fastpath", "enabled"},
	"pin-path":            {"fastpath", "pin_path"},
	"run-dir":             {"shunt", "run_dir"},
	"debug":               {"DEFAULT", "debug"},
	"log-file":            {"DEFAULT", "log_file"},
	"log-dir":             {"DEFAULT", "log_dir"},
	"use-json":            {"DEFAULT", "use_json"},
	"use-journal":         {"DEFAULT", "use_journal"},
	"use-syslog":          {"DEFAULT", "use_syslog"},
	"syslog-log-facility": {"DEFAULT", "syslog_log_facility"},
	"state_path":          {"DEFAULT", "state_path"},
}

func configSources(c *cli.Context) []config.Source {
	return *c.Generic("config-file").(sourceFlag).sources
}

// loadConfig reads the files that the command line names, and lays its flags over them.
func loadConfig(c *cli.Context) (*config.Config, error) { return loadSources(c, configSources(c)) }

func loadSources(c *cli.Context, sources []config.Source) (*config.Config, error) {
	conf, err := config.Load(sources)
	if err != nil {
		return nil, err
	}
	for flag, option := range flagOptions {
		if c.IsSet(flag) {
			conf.Override(option.section, option.name, fmt.Sprint(c.Value(flag)))
		}
		if c.Bool("no" + flag) {
			conf.Override(option.section, option.name, "false")
		}
	}
	return conf, nil
}
