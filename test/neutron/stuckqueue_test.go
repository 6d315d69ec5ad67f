//go:build e2e && stock

package neutron

import (
	"testing"

	"shunt/agent/oslo"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// A cluster leaves a queue stopped only through a race while it loses a node, so a broker of the test's own is told to.
func TestAStuckQueueIsReplaced(t *testing.T) {
	const name, address, path = "stuck@localhost", "10.90.0.1:5681", lab.StateDir + "/stuck.conf"
	s := newBareSite(t)
	s.Must(s.controller.WriteFile(path, "listeners.tcp.1 = "+address+"\ndefault_user = lab\ndefault_pass = "+controller.BrokerPassword+`
log.console = true
log.file = false
`))
	broker := labtest.Value(s.controller.StartBrokerNode("stuck", path, "RABBITMQ_NODENAME="+name, "RABBITMQ_DIST_PORT=25681"))(s)
	s.ShowLogOnFailure(broker)
	s.Must(s.controller.AwaitListener(s.Deadline(), broker, address))
	endpoint, notes := notebook("stuck")
	config := oslo.Config{TransportURL: "rabbit://" + controller.Credentials + address + "/", Queues: oslo.Queues{Durable: true}}
	s.connect(config, endpoint).stop()

	labtest.Value(s.controller.Rabbitmqctl(s.Deadline(), "--node", name, "eval", `
		{ok, Queue} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"stuck">>)),
		gen_server:stop(amqqueue:get_pid(Queue), shutdown, infinity).`))(s)
	c := s.connect(config, endpoint)
	s.Must(labtest.Contains(c.log.String(), "replacing a queue"))
	s.Must(c.Call(t.Context(), oslo.Request{Topic: "stuck", Server: "go", Method: "echo", Args: note{"heard"}}, nil))
	s.Must(labtest.Equal(notes.String(), "heard;"))
}
