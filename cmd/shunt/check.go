package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/diagnose"
	"shunt/agent/l2"
	"shunt/agent/l3"
	"shunt/agent/model"
	neutronl2 "shunt/agent/source/neutron/l2"
	neutronl3 "shunt/agent/source/neutron/l3"
	"shunt/agent/source/neutron/rpc"
	"shunt/agent/source/topology"
)

func checkCommand() *cli.Command {
	return &cli.Command{
		Name:  "check",
		Usage: "say whether an agent would work on this node, and change nothing",
		Description: `Give it an agent's flags, and run it as that agent runs: same user, capabilities and mounts.
It exits with 1 if it finds an error.

Examples:
  shunt check --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini
  shunt check --diff --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/l3_agent.ini`,
		Flags: append([]cli.Flag{
			&cli.StringFlag{Name: "agent", Usage: "check for `AGENT`, l2-agent or l3-agent; by default l3-agent if a " +
				"configuration file is named after it, both if a topology has routers here, and otherwise l2-agent"},
			&cli.BoolFlag{Name: "diff", Usage: "also list the flows, ports and rules that the agent would change"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
		}, agentFlags()...),
		Action: runCheck,
	}
}

func runCheck(c *cli.Context) error {
	var checkup diagnose.Checkup
	if c.Bool("diff") {
		checkup.Changes = []model.Change{}
	}
	agent, err := chosenAgent(c)
	if err != nil {
		return err
	}
	if agent == admin.L3 {
		checkL3(c, checkup.Of(admin.L3))
	} else if p := checkL2(c, checkup.Of(admin.L2)); c.String("agent") == "" && p.file != nil && len(p.file.RoutersOn(p.host)) > 0 {
		checkL3(c, checkup.Of(admin.L3))
	}
	if c.Bool("json") {
		err = printJSON(c.App.Writer, checkup)
	} else {
		err = checkup.Print(c.App.Writer)
	}
	if failed := checkup.Count(diagnose.SeverityError); failed > 0 && err == nil {
		return fmt.Errorf("%d of %d findings are errors", failed, len(checkup.Findings))
	}
	return err
}

// chosenAgent returns the one that --agent names, or else the one that the configuration files are named after.
func chosenAgent(c *cli.Context) (admin.Agent, error) {
	switch agent := admin.Agent(c.String("agent")); {
	case agent == admin.L3, agent == "" && slices.ContainsFunc(configSources(c), isL3Config):
		return admin.L3, nil
	case agent == admin.L2, agent == "":
		return admin.L2, nil
	default:
		return "", fmt.Errorf("--agent is %q, but must be %s or %s", agent, admin.L2, admin.L3)
	}
}

func isL3Config(source config.Source) bool {
	return strings.Contains(source.Path, "l3_agent") || strings.Contains(source.Path, "l3-agent")
}

// A dryProcess is a process that has no log, and reads its source once: either file or server.
type dryProcess struct {
	process
	file   *topology.File
	server *rpc.Client
}

// configure reads the settings of the agent that replaces program, and reports whether they are usable. own reads
// those that only this agent has.
func (p *dryProcess) configure(c *cli.Context, checker diagnose.Checker, program string, own func() error) bool {
	p.log = slog.New(slog.DiscardHandler)
	if err := p.loadConfig(c, program); err != nil {
		checker.Configuration("", nil, err)
		return false
	}
	_, err := p.config.Logging(program)
	if err = errors.Join(err, p.readSettings()); err == nil && p.topology != "" {
		p.file, err = topology.LoadFor(p.topology, p.host)
	}
	if err == nil {
		err = errors.Join(own(), p.prepareReader())
	}
	checker.Configuration(p.host, p.config.Warnings(), err)
	return err == nil
}

func (p *dryProcess) prepareReader() error {
	if p.file != nil {
		return nil
	}
	settings, err := p.serverSettings()
	// A queue with the agent's name would take the agent's replies.
	settings.Broker.Queues.Owner = ""
	if err == nil {
		p.server, err = rpc.New("shunt check on "+p.host, settings, p.log)
	}
	return err
}

// open returns nil if the source cannot be read, and otherwise what to call when that is done.
func (p *dryProcess) open(ctx context.Context, checker diagnose.Checker) (stop func()) {
	if p.file != nil {
		return func() {}
	}
	return checker.Server(ctx, p.server)
}

func checkL2(c *cli.Context, checker diagnose.Checker) *dryProcess {
	p := new(dryProcess)
	var settings model.SwitchSettings
	if !p.configure(c, checker, stockProgram[admin.L2], func() (err error) {
		settings, err = p.switchSettings()
		_, monitoringErr := p.config.SwitchMonitoring()
		if err == nil && p.file != nil {
			err = p.file.Fits(settings)
		} else if err == nil {
			_, err = p.config.ResourceProviders(settings)
		}
		return errors.Join(err, monitoringErr)
	}) {
		return p
	}
	checker.Privileges(requireSwitchCapabilities(settings),
		requireCapabilities("the fast path", fastPathCapabilities), p.fastPath)
	read := func(ctx context.Context, ids []model.PortID) (model.SwitchUpdate, error) {
		if p.file != nil {
			return p.file.SwitchUpdate(settings, ids), nil
		}
		return neutronl2.Read(ctx, p.server, settings, ids)
	}
	var preview func() (admin.SwitchPreview, error)
	if stop := p.open(c.Context, checker); stop != nil {
		defer stop()
		preview = func() (admin.SwitchPreview, error) {
			return l2.Preview(c.Context, l2.Options{Switch: settings, FastPath: p.fastPath, Log: p.log}, read)
		}
	}
	checker.Switch(c.Context, settings, p.fastPath, p.runDir, preview)
	return p
}

func checkL3(c *cli.Context, checker diagnose.Checker) {
	p := new(dryProcess)
	var settings model.RouterSettings
	if !p.configure(c, checker, stockProgram[admin.L3], func() (err error) {
		settings, err = p.config.Router()
		_, monitoringErr := p.config.RouterMonitoring()
		return errors.Join(err, monitoringErr)
	}) {
		return
	}
	checker.Privileges(requireRouterCapabilities(), nil, p.fastPath)
	read := func(ctx context.Context, present []model.RouterID) ([]*model.Router, error) {
		if p.file != nil {
			return p.file.RoutersOn(p.host), nil
		}
		return neutronl3.Read(ctx, p.server, settings, present)
	}
	var preview func() (admin.RoutingPreview, error)
	if stop := p.open(c.Context, checker); stop != nil {
		defer stop()
		preview = func() (admin.RoutingPreview, error) {
			return l3.Preview(c.Context, l3.Config{Settings: settings, FastPath: p.fastPath, Log: p.log}, read)
		}
	}
	checker.Router(c.Context, settings, p.fastPath, p.runDir, preview)
}
