package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/loader"
)

// followTimeout is how long the L2 agent may take to follow a port's switch.
const followTimeout = time.Minute

func fastPathCommand() *cli.Command {
	portFlag := func() cli.Flag {
		return &cli.StringFlag{Name: "port", Usage: "switch only `PORT`: " + admin.PortForms}
	}
	return &cli.Command{
		Name:  "fastpath",
		Usage: "switch the fast path on or off, for the node or for one port",
		Description: "Without --port the switch acts at once, needs no running agent, and forgets the ports that were switched\n" +
			"one by one. All switches keep their position until the node reboots.\n\n" +
			"Example, a roll-out that begins with one port:\n  shunt fastpath off\n  shunt fastpath on --port 10.1.0.11",
		Subcommands: []*cli.Command{
			modeCommand("on", loader.On, "accelerate traffic", "the fast path is on", portFlag()),
			modeCommand("off", loader.Off, "pass every packet to OVS", "the fast path is off; all traffic takes OVS", portFlag()),
			modeCommand("detach", loader.Detached, "switch off, and take the programs from their devices",
				"the fast path is detached; all traffic takes OVS"),
			handOverCommand(),
		},
		Action: func(c *cli.Context) error {
			return fmt.Errorf("say on, off, detach or hand-over; see %s --help", c.Command.HelpName)
		},
	}
}

// switched is the output of "shunt fastpath --json".
type switched struct {
	Mode string       `json:"mode"`
	Port model.PortID `json:"port,omitempty"`
}

func modeCommand(name string, mode loader.Mode, usage, done string, flags ...cli.Flag) *cli.Command {
	return &cli.Command{
		Name:         name,
		Usage:        usage,
		Description:  "Example:\n  shunt fastpath " + name,
		Flags:        append(append(flags, configFlags()...), runDirFlag(), pinPathFlag(), &cli.BoolFlag{Name: "json", Usage: "print JSON"}),
		Before:       refuseArguments,
		OnUsageError: usageError,
		Action: func(c *cli.Context) error {
			node, err := locateFastPath(c)
			if err != nil {
				return err
			}
			result, text := switched{Mode: name}, done
			if c.IsSet("port") {
				result.Port, text, err = node.switchPort(c, mode == loader.On)
			} else {
				err = loader.SetMode(node.pinPath, mode)
			}
			if err != nil {
				return hintAtPinPath(err)
			}
			if c.Bool("json") {
				return json.NewEncoder(c.App.Writer).Encode(result)
			}
			_, err = fmt.Fprintln(c.App.Writer, text)
			return err
		},
	}
}

func handOverCommand() *cli.Command {
	return &cli.Command{
		Name:  "hand-over",
		Usage: "give conntrack the connections that have opened in the fast path",
		Description: "An agent does this when it stops, and so do off and detach. Run it after one was killed, before the stock\n" +
			"agent starts. The L2 agent's systemd unit does.\n\nExample:\n  shunt fastpath hand-over",
		Flags:        append(configFlags(), pinPathFlag()),
		Before:       refuseArguments,
		OnUsageError: usageError,
		Action: func(c *cli.Context) error {
			node, err := locateFastPath(c)
			if err != nil {
				return err
			}
			return loader.HandOverAll(node.pinPath)
		},
	}
}

func pinPathFlag() cli.Flag {
	return &cli.StringFlag{Name: "pin-path", Usage: "the `DIR` of the pinned maps; equals [fastpath] pin_path"}
}

func hintAtPinPath(err error) error {
	if errors.Is(err, loader.ErrNotLoaded) {
		return fmt.Errorf("%w; if the agent uses another pin path, pass its --config-file, or --pin-path", err)
	}
	return err
}

// fastPathPlace says where this node keeps its maps and its agents' sockets.
type fastPathPlace struct{ pinPath, runDir string }

func locateFastPath(c *cli.Context) (fastPathPlace, error) {
	conf, err := loadConfig(c)
	if err != nil {
		return fastPathPlace{}, err
	}
	settings, settingsErr := conf.FastPath()
	runDir, runDirErr := conf.RunDir()
	return fastPathPlace{settings.PinPath, runDir}, errors.Join(settingsErr, runDirErr)
}

// findPort asks the L2 agent for the port that --port names.
func (p fastPathPlace) findPort(c *cli.Context) (admin.Port, error) {
	status, err := admin.Query[admin.SwitchStatus](c.Context, p.runDir, admin.L2)
	if err != nil {
		return admin.Port{}, fmt.Errorf("--port needs the L2 agent: %w", err)
	}
	return admin.FindPort(status.Ports, c.String("port"))
}

// switchPort returns the port's id, and what has become of it.
func (p fastPathPlace) switchPort(c *cli.Context, on bool) (id model.PortID, outcome string, err error) {
	port, err := p.findPort(c)
	if err != nil {
		return "", "", err
	}
	ctx, cancel := context.WithTimeout(c.Context, followTimeout)
	defer cancel()
	if err := loader.SetPort(ctx, p.pinPath, port.ID, on); err != nil {
		return "", "", err
	}
	if !on {
		return port.ID, fmt.Sprintf("port %s takes OVS", port.Label()), nil
	}
	if port, err = p.findPort(c); err != nil || port.Accelerated {
		return port.ID, fmt.Sprintf("port %s is accelerated", port.Label()), err
	}
	return "", "", fmt.Errorf("port %s is switched on, but stays on OVS for now: %s", port.Label(), cmp.Or(port.Reason, "it is not wired"))
}
