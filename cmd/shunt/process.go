package main

import (
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// agentFlags returns the flags of both agents. Apart from Shunt's own three, they are the stock agents'.
func agentFlags() []cli.Flag {
	return slices.Concat(configFlags(), []cli.Flag{
		&cli.StringFlag{Name: "topology", TakesFile: true, Usage: "follow a YAML `FILE` instead of a server; SIGHUP reloads it"},
		&cli.BoolFlag{Name: "accelerate", Usage: "use the eBPF fast path; equals [fastpath] enabled = true"},
		runDirFlag(),
		&cli.StringFlag{Name: "state_path", Hidden: true},
	}, logFlags())
}

// A process holds what both agents need before they start.
type process struct {
	config   *config.Config
	log      *slog.Logger
	host     string
	runDir   string
	fastPath model.FastPathSettings
	// topology is the path of the topology file, or empty if a server drives the agent.
	topology string
	// warnings are those that the configuration does not account for.
	warnings []string
	// reloads receives SIGHUP.
	reloads <-chan os.Signal
	// rpcMetrics is nil unless a server drives the agent.
	rpcMetrics *admin.RPCMetrics
}

// agentAction prepares an agent that takes the place of the stock one called program, and runs it.
func agentAction(program string, run func(*cli.Context, *process) error) cli.ActionFunc {
	return func(c *cli.Context) error {
		// SIGHUP is caught with a server too: logrotate and "systemctl reload" send it, and must not end the agent.
		reloads := make(chan os.Signal, 1)
		signal.Notify(reloads, syscall.SIGHUP)
		p := &process{reloads: reloads}
		if err := p.loadConfig(c, program); err != nil {
			return err
		}
		logging, err := p.config.Logging(program)
		if err != nil {
			return err
		}
		if p.log, err = newLogger(logging, program, systemLogSockets); err != nil {
			return err
		}
		slog.SetDefault(p.log)

		if err = p.readSettings(); err == nil {
			p.log.Info("starting", "agent", c.Command.Name, "version", version(), "host", p.host)
			err = run(c, p)
		}
		// main reports on standard error, where an operator who reads the log file would miss it.
		if err != nil && (logging.File != "" || logging.Syslog || logging.Journal) {
			p.log.Error("the agent cannot go on", "error", err)
		}
		return err
	}
}

// loadConfig reads the files of the agent that takes the place of the stock one called program.
func (p *process) loadConfig(c *cli.Context, program string) (err error) {
	sources := configSources(c)
	if p.topology = c.String("topology"); p.topology == "" {
		sources = config.WithDefaults(sources, program)
	}
	if p.config, err = loadSources(c, sources); err == nil {
		p.config.ActAs(program)
	}
	return err
}

func (p *process) readSettings() (err error) {
	if p.host, err = p.config.Host(); err != nil {
		return err
	}
	if p.runDir, err = p.config.RunDir(); err != nil {
		return err
	}
	p.fastPath, err = p.config.FastPath()
	return err
}

// followTopology gives the L2 agent the defaults that suit its topology, if it has one.
func (p *process) followTopology() error {
	if p.topology == "" {
		return nil
	}
	file, err := topology.LoadFor(p.topology, p.host)
	if err == nil {
		p.config.FollowTopology(config.Topology(file.Needs(p.host)))
	}
	return err
}

func (p *process) switchSettings() (model.SwitchSettings, error) {
	if err := p.followTopology(); err != nil {
		return model.SwitchSettings{}, err
	}
	return p.config.Switch()
}

// logWarnings logs the options that have no effect and returns them for status. It comes after all settings are read.
func (p *process) logWarnings() []string {
	warnings := slices.Concat(p.config.Warnings(), p.warnings)
	for _, warning := range warnings {
		p.log.Warn(warning)
	}
	return warnings
}
