//go:build e2e && stock

package neutron

import (
	"fmt"
	"testing"

	"shunt/agent/oslo"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// addBrokerNode starts a node of a cluster of three, which is the least that outlives the loss of one.
func (s site) addBrokerNode(number int) (node *lab.Process, url string) {
	s.Helper()
	const config = `listeners.tcp.1 = %s
default_user = lab
default_pass = ` + controller.BrokerPassword + `
log.console = true
log.file = false
`
	name, address := fmt.Sprint("broker", number), fmt.Sprint("10.90.0.1:", 5680+number)
	path := lab.StateDir + "/" + name + ".conf"
	s.Must(s.controller.WriteFile(path, fmt.Sprintf(config, address)))
	node = labtest.Value(s.controller.StartBrokerNode(name, path, "RABBITMQ_NODENAME="+name+"@localhost", fmt.Sprint("RABBITMQ_DIST_PORT=", 25680+number)))(s)
	s.ShowLogOnFailure(node)
	s.Must(s.controller.AwaitListener(s.Deadline(), node, address))
	if number > 1 {
		for _, command := range [][]string{{"stop_app"}, {"join_cluster", "broker1@localhost"}, {"start_app"}} {
			labtest.Value(s.controller.Rabbitmqctl(s.Deadline(), append([]string{"--node", name + "@localhost"}, command...)...))(s)
		}
	}
	return node, "rabbit://" + controller.Credentials + address + "/"
}

func TestAQueueOnADeadBrokerNodeIsReplaced(t *testing.T) {
	s := newBareSite(t)
	_, survivor := s.addBrokerNode(1)
	s.addBrokerNode(2)
	doomed, home := s.addBrokerNode(3)
	endpoint, notes := notebook("stuck")
	durable := oslo.Queues{Durable: true}
	s.connect(oslo.Config{TransportURL: home, Queues: durable}, endpoint).stop()

	doomed.KillGroup()
	c := s.connect(oslo.Config{TransportURL: survivor, Queues: durable}, endpoint)
	s.Must(labtest.Contains(c.log.String(), "replacing a queue"))
	s.Must(c.Call(t.Context(), oslo.Request{Topic: "stuck", Server: "go", Method: "echo", Args: note{"heard"}}, nil))
	s.Must(labtest.Equal(notes.String(), "heard;"))
}
