//go:build e2e

package scale

import (
	"errors"
	"fmt"
	"regexp"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// patience bounds each wait. It allows for a busy machine.
const patience = 5 * time.Minute

const config = `[DEFAULT]
host = ` + localNode + `
state_path = ` + lab.StateDir + `
interface_driver = openvswitch
enable_metadata_proxy = false
[ovs]
datapath_type = %s
bridge_mappings = external:` + lab.ExternalBridge + `
[agent]
l2_population = true
arp_responder = true
`

// loneNode is the only one of its topology that exists. Its methods fail the benchmark instead of returning errors.
type loneNode struct {
	labtest.T
	*lab.Node
	agents map[admin.Agent]*lab.Process
}

func newLoneNode(b *testing.B, file *topology.File) *loneNode {
	n := &loneNode{T: labtest.T{TB: b, Patience: patience}, agents: map[admin.Agent]*lab.Process{}}
	var err error
	n.Node, err = labtest.New(b).AddNode(b.Context(), localNode, localIP)
	n.Must(err)
	n.Must(n.WriteFile(lab.ConfigPath, fmt.Sprintf(config, n.Datapath)))
	n.write(file)
	return n
}

func (n *loneNode) write(file *topology.File) {
	text, err := file.Marshal()
	n.Must(err)
	n.Must(n.WriteFile(lab.TopologyPath, string(text)))
}

func (n *loneNode) start(agent admin.Agent) {
	process, err := n.Start(string(agent),
		labtest.Binary(n), string(agent), "--accelerate", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath)
	n.Must(err)
	n.agents[agent] = process
}

func (n *loneNode) stop(agent admin.Agent) {
	n.Must(n.agents[agent].Stop(n.Context()))
	delete(n.agents, agent)
}

// usage is zero for an agent that does not run.
func (n *loneNode) usage(process *lab.Process) (usage lab.Usage) {
	if process != nil {
		var err error
		usage, err = process.Usage()
		n.Must(err)
	}
	return usage
}

// await returns when check first succeeded.
func (n *loneNode) await(agent admin.Agent, check func() error) time.Time {
	n.Helper()
	n.Must(lab.Poll(n.Context(), 100*time.Millisecond, patience, func() error {
		return errors.Join(n.agents[agent].Exited(), check())
	}))
	return time.Now()
}

// awaitPorts waits until the L2 agent is in sync, with that many ports up and accelerated.
func (n *loneNode) awaitPorts(count int) time.Time {
	n.Helper()
	return n.await(admin.L2, func() error {
		status, err := n.SwitchStatus(n.Context())
		if err != nil {
			return err
		}
		for _, port := range status.Ports {
			if port.State != admin.PortUp || !port.Accelerated {
				return fmt.Errorf("%+v", port)
			}
		}
		if !status.Sync.InSync || len(status.Ports) != count {
			return fmt.Errorf("%d of %d ports, and %+v", len(status.Ports), count, status.Sync)
		}
		return nil
	})
}

// awaitRouters waits until the L3 agent is in sync, with that many routers up and accelerated.
func (n *loneNode) awaitRouters(count int) time.Time {
	n.Helper()
	return n.await(admin.L3, func() error {
		status, err := n.RoutingStatus(n.Context())
		if err != nil {
			return err
		}
		for _, router := range status.Routers {
			if router.State != admin.RouterUp || !router.Accelerated {
				return fmt.Errorf("%+v", router)
			}
		}
		if !status.Sync.InSync || len(status.Routers) != count {
			return fmt.Errorf("%d of %d routers, and %+v", len(status.Routers), count, status.Sync)
		}
		return nil
	})
}

var portUp = regexp.MustCompile(`time=(\S+) .*"a port has changed state" .* state=up`)

// nextPortUp runs plug, and returns when the L2 agent next logged a port as up. Asking for the status often enough to
// tell would cost a large node more than the port does.
func (n *loneNode) nextPortUp(plug func()) (at time.Time) {
	n.Helper()
	agent := n.agents[admin.L2]
	seen := len(agent.Log())
	plug()
	n.await(admin.L2, func() (err error) {
		match := portUp.FindStringSubmatch(agent.Log()[seen:])
		if match == nil {
			return errors.New("no port has come up")
		}
		at, err = time.Parse(time.RFC3339, match[1])
		return err
	})
	return at
}
