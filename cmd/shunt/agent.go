package main

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/process"
)

// agentFlags returns the flags of the agents, but for those named. Apart from Shunt's own three, they are the stock agents'.
func agentFlags(without ...string) []cli.Flag {
	flags := slices.Concat(configFlags(), []cli.Flag{
		&cli.StringFlag{Name: "topology", TakesFile: true, Usage: "follow a YAML `FILE` instead of a server; SIGHUP reloads it"},
		&cli.BoolFlag{Name: "accelerate", Usage: "use the eBPF fast path; equals [fastpath] enabled = true"},
		runDirFlag(),
		&cli.StringFlag{Name: "state_path", Hidden: true},
	}, logFlags())
	return slices.DeleteFunc(flags, func(f cli.Flag) bool { return slices.Contains(without, f.Names()[0]) })
}

// logFlags returns oslo.log's flags, so that a stock unit file needs only its command changed.
func logFlags() []cli.Flag {
	flags := []cli.Flag{
		&cli.BoolFlag{Name: "debug", Aliases: []string{"d"}, Usage: "log in detail"},
		&cli.StringFlag{Name: "log-file", Aliases: []string{"logfile"}, Usage: "append the log to `FILE`"},
		&cli.StringFlag{Name: "log-dir", Aliases: []string{"logdir"}, Usage: "the `DIR` of a relative or unnamed log file"},
		&cli.BoolFlag{Name: "use-json", Usage: "log JSON lines"},
		&cli.BoolFlag{Name: "use-syslog", Usage: "log to syslog"},
		&cli.BoolFlag{Name: "use-journal", Usage: "log to systemd's journal"},
	}
	for _, name := range []string{"syslog-log-facility", "log-config-append", "log-config", "log_config", "log-date-format"} {
		flags = append(flags, &cli.StringFlag{Name: name, Hidden: true})
	}
	for _, name := range []string{
		"watch-log-file", "nodebug", "nouse-json", "nouse-syslog", "nouse-journal", "nowatch-log-file",
	} {
		flags = append(flags, &cli.BoolFlag{Name: name, Hidden: true})
	}
	return flags
}

// exampleFiles are the flags with which each agent's systemd unit names its files, as the help's examples show them.
var exampleFiles = map[admin.Agent]string{
	admin.L2: " \\\n    --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini \\\n" +
		"    --config-dir /etc/neutron/agent.conf.d \\\n    --config-file /etc/neutron/neutron.conf",
	admin.L3: " \\\n    --config-file /etc/neutron/neutron.conf \\\n" +
		"    --config-dir /etc/neutron/agent.conf.d \\\n    --config-file /etc/neutron/l3_agent.ini",
	admin.DHCP:     " \\\n    --config-file /etc/neutron/neutron.conf \\\n    --config-file /etc/neutron/dhcp_agent.ini",
	admin.Metadata: " \\\n    --config-file /etc/neutron/neutron.conf \\\n    --config-file /etc/neutron/metadata_agent.ini",
	admin.Metering: " \\\n    --config-file /etc/neutron/neutron.conf \\\n" +
		"    --config-dir /etc/neutron/agent.conf.d \\\n    --config-file /etc/neutron/metering_agent.ini",
}

// agentInputs reads the files that an agent would, given this command line.
func agentInputs(c *cli.Context, agent admin.Agent) (in process.Inputs, err error) {
	in = process.Inputs{Agent: agent, TopologyPath: c.String("topology")}
	sources := configSources(c)
	if in.TopologyPath == "" {
		sources = config.WithDefaults(sources, process.StockProgram[agent])
	}
	if in.Config, err = loadSources(c, sources); err == nil {
		in.Config.ActAs(process.StockProgram[agent])
	}
	return in, err
}

// An agentProcess holds what every agent needs before it starts.
type agentProcess struct {
	*process.Settings
	log *slog.Logger
	// warnings are those that the configuration does not account for.
	warnings []string
	// reloads receives SIGHUP.
	reloads <-chan os.Signal
	// rpcMetrics is nil unless a server drives the agent.
	rpcMetrics *admin.RPCMetrics
	fleet      *admin.FleetReporter
}

// agentAction prepares an agent, and runs it.
func agentAction(agent admin.Agent, run func(context.Context, *agentProcess) error) cli.ActionFunc {
	return func(c *cli.Context) error {
		// SIGHUP is caught with a server too: logrotate and "systemctl reload" send it, and must not end the agent.
		reloads := make(chan os.Signal, 1)
		signal.Notify(reloads, syscall.SIGHUP)
		in, err := agentInputs(c, agent)
		if err != nil {
			return err
		}
		logging, err := in.Logging()
		if err != nil {
			return err
		}
		p := &agentProcess{reloads: reloads}
		if p.log, err = process.NewLogger(logging, process.StockProgram[agent]); err != nil {
			return err
		}
		slog.SetDefault(p.log)

		if err = p.prepare(in); err == nil {
			err = run(c.Context, p)
		}
		// main reports on standard error, where an operator who reads the log file would miss it.
		if err != nil && (logging.File != "" || logging.Syslog || logging.Journal) {
			p.log.Error("the agent cannot go on", "error", err)
		}
		return err
	}
}

func (p *agentProcess) prepare(in process.Inputs) (err error) {
	if p.Settings, err = in.Read(); err != nil {
		return err
	}
	p.log.Info("starting", "agent", p.Agent, "version", version(), "host", p.Host)
	p.fleet = admin.NewFleetReporter(version())
	p.Server.Report = p.fleet.Next
	if p.Topology == nil {
		p.Server.Broker.Observer = p.observeBroker()
	}
	return p.RequireCapabilities()
}

// logWarnings logs the options that have no effect and returns them for status.
func (p *agentProcess) logWarnings() []string {
	warnings := slices.Concat(p.Config.Warnings(), p.warnings)
	for _, warning := range warnings {
		p.log.Warn(warning)
	}
	return warnings
}

// A runner is an agent that is ready to run.
type runner interface {
	admin.Health
	Run(context.Context) error
}

// open claims the agent's status socket and its metrics port, and returns all warnings for its status.
func (p *agentProcess) open() (socket *admin.Socket, port metricsPort, warnings []string, err error) {
	if socket, err = admin.Listen(p.RunDir, p.Agent); err != nil {
		return nil, port, nil, err
	}
	port = p.openMetricsPort()
	return socket, port, append(p.logWarnings(), port.warnings...), nil
}

// runAgent runs an agent together with what shows its state, until ctx ends.
func runAgent[S interface{ Common() admin.Status }](
	ctx context.Context, p *agentProcess, socket *admin.Socket, port metricsPort, agent runner, status func() S, metrics prometheus.Collector,
) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return admin.Serve(ctx, socket, status) })
	go p.serveMetrics(ctx, port, agent, metrics)
	process.NotifySystemd(ctx, group, p.log, func() admin.Status { return status().Common() }, agent.Alive)
	group.Go(func() error { return agent.Run(ctx) })
	return group.Wait()
}
