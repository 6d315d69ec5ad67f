package diagnose

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/process"
	"shunt/agent/source/neutron/rpc"
)

// Request says what to check.
type Request struct {
	Agent admin.Agent
	// Guessed says that the operator has named no agent. Those that a topology needs are then checked too.
	Guessed bool
	// Diff asks for Checkup.Changes.
	Diff bool
	// Load reads an agent's files.
	Load func(admin.Agent) (process.Inputs, error)
	// Switch, Router, DHCP and Metering are the agents' dry runs. Each calls read for the state that it should bring about.
	Switch   func(context.Context, *process.Settings, ReadPorts) (admin.SwitchDryRun, error)
	Router   func(context.Context, *process.Settings, ReadRouters) (admin.RoutingDryRun, error)
	DHCP     func(context.Context, *process.Settings, ReadNetworks) (admin.DHCPDryRun, error)
	Metering func(context.Context, *process.Settings, ReadLabels) (admin.MeteringDryRun, error)
}

// ReadPorts answers for the plugged ports.
type ReadPorts = func(context.Context, []model.PortID) (model.SwitchUpdate, error)

// ReadRouters is given the routers that the node has, and returns those that it should have.
type ReadRouters = func(context.Context, []model.RouterID) ([]*model.Router, error)

// ReadNetworks is the same for the networks that the node serves DHCP to.
type ReadNetworks = func(context.Context, []model.NetworkID) ([]*model.DHCPNetwork, error)

// Check says whether an agent would work on this node, and what it would change. It changes nothing itself.
func Check(ctx context.Context, request Request) *Checkup {
	checkup := new(Checkup)
	if request.Diff {
		checkup.Changes = []model.Change{}
	}
	s := checkup.check(ctx, request, request.Agent)
	if request.Guessed && s != nil && s.Agent == admin.L2 && s.Topology != nil && len(s.Topology.RoutersOn(s.Host)) > 0 {
		checkup.check(ctx, request, admin.L3)
		if len(s.Topology.MeteringLabels) > 0 {
			checkup.check(ctx, request, admin.Metering)
		}
	}
	return checkup
}

// check returns the agent's settings, or nil if they are refused.
func (checkup *Checkup) check(ctx context.Context, request Request, agent admin.Agent) *process.Settings {
	c := &checker{checkup: checkup, agent: agent}
	if !c.configure(request) {
		return nil
	}
	c.privileges()
	if c.server != nil {
		if stop := c.openServer(ctx); stop != nil {
			defer stop()
		} else {
			c.server = nil
		}
	}
	switch agent {
	case admin.L2:
		c.switchNode(ctx, request)
	case admin.L3:
		c.routerNode(ctx, request)
	case admin.DHCP:
		c.dhcpNode(ctx, request)
	case admin.Metadata:
		c.metadataNode(ctx)
	case admin.Metering:
		c.meteringNode(ctx, request)
	}
	return c.Settings
}

// configure reports whether the agent's settings are usable.
func (c *checker) configure(request Request) bool {
	const subject = "configuration"
	in, err := request.Load(c.agent)
	if err == nil && request.Guessed && c.agent == admin.L2 && in.TopologyPath == "" {
		if setting, found := in.Config.OnlyForRouters(); found {
			c.fail(subject, setting+" is the L3 agent's, and no option is the L2 agent's", "pass --agent l3-agent, or else --agent l2-agent")
			return false
		}
	}
	if err == nil {
		_, errLogging := in.Logging()
		c.Settings, err = in.Read()
		err = errors.Join(errLogging, err)
		for _, warning := range in.Config.Warnings() {
			c.warn(subject, warning, "remove the option, or keep the stock agent on this node if it is needed")
		}
	}
	if err == nil && c.Topology == nil {
		settings := c.Server
		// A queue with the agent's name would take the agent's replies.
		settings.Broker.Queues.Owner = ""
		c.server, err = rpc.New("shunt check on "+c.Host, settings, slog.New(slog.DiscardHandler))
	}
	if err != nil {
		for line := range strings.SplitSeq(err.Error(), "\n") {
			c.fail(subject, line, "correct this and check again; the rest of the check needs the configuration")
		}
		return false
	}
	c.pass(subject, "accepted, for host "+c.Host)
	return true
}

// mayDryRun records a finding unless the node is ready for a dry run, and the source can be read.
func (c *checker) mayDryRun(subject string, ready bool) bool {
	if ready = ready && (c.Topology != nil || c.server != nil); !ready {
		c.warn(subject, "not checked, and left out of any diff", "mend the errors above, and check again")
	}
	return ready
}
