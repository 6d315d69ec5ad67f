package diagnose

import (
	"context"
	"errors"
	"fmt"

	"shunt/agent/oslo"
)

// openServer logs in to every broker and calls neutron-server. If that works it leaves the connection open, and
// returns what closes it. Otherwise it returns nil.
func (c *checker) openServer(ctx context.Context) (stop func()) {
	usable := false
	for _, login := range c.server.TryLogins(ctx) {
		if login.Err == nil {
			usable = true
			c.pass("broker", "logged in to "+login.Broker)
		} else {
			c.fail("broker", fmt.Sprintf("%s: %v", login.Broker, login.Err), loginFix(login.Err))
		}
	}
	if !usable {
		return nil
	}
	stop, err := c.server.Open(ctx)
	if err != nil {
		c.fail("server", "neutron-server does not answer: "+err.Error(),
			"start neutron-server's RPC workers, and give them the same transport_url and control_exchange")
		return nil
	}
	c.pass("server", "neutron-server answers")
	return stop
}

func loginFix(err error) string {
	switch {
	case errors.Is(err, oslo.ErrLoginRefused):
		return "correct the user, password and virtual host in [DEFAULT] transport_url; write special characters percent-encoded"
	case errors.Is(err, oslo.ErrUntrusted):
		return "name the broker's CA in ssl_ca_file, and dial the broker by a name in its certificate; " +
			"[shunt] verify_broker = false connects unchecked, as Zed does without ssl_ca_file"
	case errors.Is(err, oslo.ErrExchange):
		return "set control_exchange, amqp_durable_queues, amqp_auto_delete and rabbit_quorum_queue as neutron-server has them"
	}
	return "check that the broker runs, and the address in [DEFAULT] transport_url, the firewall and the ssl options"
}
