//go:build e2e

package neutron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

const agentConfigPath = lab.StateDir + "/agents.ini"

// agentConfig is read by stock and Shunt alike. Every way in which an agent serves metadata is off, so that nothing
// in the lab has a reason to use the metadata address.
const agentConfig = `[DEFAULT]
interface_driver = openvswitch
enable_metadata_proxy = false
enable_isolated_metadata = false
force_metadata = false
[ovs]
datapath_type = %s
local_ip = %s
bridge_mappings = external:` + lab.ExternalBridge + `
[agent]
tunnel_types = vxlan
[securitygroup]
firewall_driver = openvswitch
`

// Options for addNodeWith, which may be joined.
const (
	withL2Population = "[agent]\nl2_population = true\narp_responder = true\n"
	withHybrid       = "[securitygroup]\nfirewall_driver = iptables_hybrid\n"
	// withMetadataProxy only has routers listen. No VM asks, and each has a route that would keep it from doing so.
	withMetadataProxy = "[DEFAULT]\nenable_metadata_proxy = true\n"
)

// withDVR makes both of a node's agents distributed. The mode is dvr, dvr_snat or dvr_no_external.
func withDVR(mode string) string {
	return withL2Population + "enable_distributed_routing = true\n[DEFAULT]\nagent_mode = " + mode + "\n"
}

// program is an agent that a node can run.
type program struct {
	// binary is the name under which the server lists it.
	binary string
	// shunt is empty for a stock agent.
	shunt   admin.Agent
	options string
	// accelerate has no meaning for a stock agent.
	accelerate bool
}

// with returns the program with more options, which start with a section's name. To a node, it is another program.
func (p program) with(options string) program {
	p.options += options
	return p
}

func (p program) unaccelerated() program {
	p.accelerate = false
	return p
}

const routerExtensions = "[agent]\nextensions = port_forwarding,fip_qos,gateway_ip_qos\n"

// quickHeartbeats has Shunt notice a broken link, or that it was taken for dead, within seconds.
const quickHeartbeats = "[oslo_messaging_rabbit]\nheartbeat_timeout_threshold = 6\n[agent]\nreport_interval = 5\n"

var (
	shuntL2   = program{"neutron-openvswitch-agent", admin.L2, quickHeartbeats, true}
	shuntL3   = program{"neutron-l3-agent", admin.L3, quickHeartbeats + routerExtensions, true}
	stockL2   = program{binary: "neutron-openvswitch-agent"}
	stockL3   = program{binary: "neutron-l3-agent", options: routerExtensions}
	stockDHCP = program{binary: "neutron-dhcp-agent"}
)

type node struct {
	*lab.Node
	running map[program]*lab.Process
}

// addNode adds a node that lasts as long as the test, and starts programs on it. The first must be an L2 agent.
func (s site) addNode(l2population bool, programs ...program) *node {
	s.Helper()
	if l2population {
		return s.addNodeWith(withL2Population, programs...)
	}
	return s.addNodeWith("", programs...)
}

// addNodeWith is addNode with options, in INI form, for all of the node's agents. They override agentConfig.
func (s site) addNodeWith(options string, programs ...program) *node {
	s.Helper()
	s.nodes++
	n := &node{labtest.Value(s.AddNode(s.Context(), fmt.Sprint("node", s.nodes), netip.Addr{}))(s), map[program]*lab.Process{}}
	s.Cleanup(func() { s.retire(n) })
	s.Must(n.WriteFile(controller.CommonConfigPath, fmt.Sprintf(controller.CommonConfig, n.Name, controller.TransportURL)))
	s.Must(n.WriteFile(agentConfigPath, fmt.Sprintf(agentConfig, n.Datapath, n.LocalIP)+options))
	for _, p := range programs {
		s.start(n, p)
		s.awaitAlive(n, p)
	}
	return n
}

// awaitAlive waits until the server lists the agent. A port that is created before that never gets bound.
func (s site) awaitAlive(n *node, p program) {
	s.Helper()
	s.AwaitThat(p.binary+" is alive on "+n.Name, func() error {
		if err := n.running[p].Exited(); err != nil {
			return err
		}
		_, err := s.agentID(n, p)
		return err
	})
}

// swap stops one agent, starts another in its place and waits until that is in sync.
func (s site) swap(n *node, from, to program) {
	s.Helper()
	s.stop(n, from)
	s.start(n, to)
	s.awaitSync(n, to)
}

// retire takes the node out of the cloud, so that nothing of a later test is scheduled to it.
func (s site) retire(n *node) {
	for _, process := range n.running {
		process.Kill()
	}
	n.VSwitchd.Kill()
	n.OVSDB.Kill()
	ctx := context.WithoutCancel(s.Context())
	for _, agent := range s.listAgents(ctx, agents.ListOpts{Host: n.Name}) {
		s.Must(agents.Delete(ctx, s.api, agent.ID).ExtractErr())
	}
}

func (s site) listAgents(ctx context.Context, filter agents.ListOpts) []agents.Agent {
	s.Helper()
	return labtest.Value(agents.ExtractAgents(labtest.Value(agents.List(s.api, filter).AllPages(ctx))(s)))(s)
}

func (s site) agentID(n *node, p program) (string, error) {
	for _, agent := range s.listAgents(s.Context(), agents.ListOpts{Host: n.Name, Binary: p.binary}) {
		if agent.Alive {
			return agent.ID, nil
		}
	}
	return "", errors.New("the server knows no such live agent")
}

func (s site) start(n *node, p program) {
	s.Helper()
	argv := []string{p.binary}
	if p.shunt != "" {
		argv = []string{labtest.Binary(s), string(p.shunt)}
	}
	if p.accelerate {
		argv = append(argv, "--accelerate")
	}
	options := lab.StateDir + "/" + p.binary + ".ini"
	s.Must(n.WriteFile(options, p.options))
	argv = append(argv, "--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath, "--config-file", options)
	process := labtest.Value(n.Start(strings.TrimSpace(p.binary+" "+string(p.shunt)), argv...))(s)
	s.ShowLogOnFailure(process)
	n.running[p] = process
}

func (s site) stop(n *node, p program) {
	s.Helper()
	s.end(n.running[p], p)
	delete(n.running, p)
}

// stockStopTimeout is how long a stock agent has to end. The L2 agent of 2026.2 hangs, and systemd would kill it too.
const stockStopTimeout = 20 * time.Second

func (s site) end(process *lab.Process, p program) {
	s.Helper()
	if p.shunt != "" {
		s.Must(process.Stop(s.Deadline()))
		s.Must(labtest.Equal(labtest.Value(process.Wait(s.Deadline()))(s), 0))
		return
	}
	ctx, cancel := context.WithTimeout(s.Context(), stockStopTimeout)
	defer cancel()
	if process.Stop(ctx) != nil {
		s.Log(process, "did not end, and is killed")
		process.Kill()
	}
}

func (n *node) status(ctx context.Context, p program) (admin.Status, error) {
	if err := n.running[p].Exited(); err != nil {
		return admin.Status{}, err
	}
	return admin.Query[admin.Status](ctx, n.Path(model.DefaultRunDir), p.shunt)
}

// stockSyncMarks are what the stock agents log after their first pass. The L3 agent's comes once it has asked for its
// routers, and before it has built them.
var stockSyncMarks = map[string]string{
	stockL2.binary:   "Agent rpc_loop - iteration:0 completed",
	stockL3.binary:   "L3 agent started",
	stockDHCP.binary: "Synchronizing state complete",
}

func (s site) awaitSync(n *node, p program) {
	s.Helper()
	s.AwaitThat(p.binary+" is in sync on "+n.Name, func() error {
		if p.shunt == "" {
			if mark := stockSyncMarks[p.binary]; !strings.Contains(n.running[p].Log(), mark) {
				return cmp.Or(n.running[p].Exited(), fmt.Errorf("it has not logged %q", mark))
			}
			return nil
		}
		status, err := n.status(s.Context(), p)
		if err == nil && (!status.Source.Connected || !status.Sync.InSync) {
			return fmt.Errorf("%+v", status)
		}
		return err
	})
}

// crash kills an agent of Shunt's, starts it again and waits until it is in sync.
func (s site) crash(n *node, p program) {
	s.Helper()
	n.running[p].Kill()
	s.start(n, p)
	s.awaitSync(n, p)
}

// awaitHits repeats traffic until the node's fast path has forwarded more of it than stray packets could explain.
func (s site) awaitHits(n *node, traffic func() error) {
	s.Helper()
	const burst = 20
	s.AwaitThat("the fast path is hit on "+n.Name, func() error {
		before := labtest.Value(n.SwitchStatus(s.Context()))(s).FastPath
		for range burst {
			s.Must(traffic())
		}
		after := labtest.Value(n.SwitchStatus(s.Context()))(s).FastPath
		if after.Hits-before.Hits < burst {
			return fmt.Errorf("from %+v to %+v", before, after)
		}
		return nil
	})
}

// partition cuts the node off from the broker until the returned function is called. Tenant traffic is not affected.
func (s site) partition(n *node, programs ...program) (heal func()) {
	s.Helper()
	s.Must(n.Netlink.LinkSetDown(labtest.Value(n.Link(lab.ManagementNIC))(s)))
	s.AwaitThat("both ends have noticed", func() error {
		for _, p := range programs {
			if labtest.Value(n.status(s.Context(), p))(s).Source.Connected {
				return errors.New(string(p.shunt) + " is connected")
			}
		}
		if strings.Contains(labtest.Value(s.controller.Rabbitmqctl(s.Context(), "list_connections", "peer_host"))(s), n.ManagementIP.String()+"\n") {
			return errors.New("the broker has a connection")
		}
		return nil
	})
	return func() { s.Must(n.SetLinkUp(lab.ManagementNIC)) }
}
