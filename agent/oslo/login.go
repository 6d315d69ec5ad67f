package oslo

import (
	"context"
	"errors"
	"fmt"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

// ErrLoginRefused says that a broker was reached, and did not accept the user, password or virtual host.
var ErrLoginRefused = errors.New("login refused")

// ErrExchange says that the login worked, but the exchange is missing or not declared as Config says.
var ErrExchange = errors.New("wrong exchange")

// Login is the outcome of one attempt to use a broker.
type Login struct {
	Broker string
	Err    error
}

// TryLogins connects once to each broker, and leaves nothing behind on it.
func (c *Conn) TryLogins(ctx context.Context) []Login {
	logins := make([]Login, len(c.url.brokers))
	var group sync.WaitGroup
	for i, b := range c.url.brokers {
		group.Go(func() { logins[i] = Login{b.address(), c.tryLogin(ctx, b)} })
	}
	group.Wait()
	return logins
}

func (c *Conn) tryLogin(ctx context.Context, b broker) error {
	ctx, cancel := context.WithTimeout(ctx, 2*dialTimeout)
	defer cancel()
	s, err := c.dial(ctx, b)
	if errors.Is(err, amqp.ErrCredentials) || errors.Is(err, amqp.ErrVhost) {
		return fmt.Errorf("%w: %w", ErrLoginRefused, err)
	}
	if err != nil {
		return err
	}
	defer s.close(false)
	if s.channel, err = s.amqp.Channel(); err != nil {
		return fmt.Errorf("open channel: %w", err)
	}
	// The passive declaration fails where the other would create the exchange. The other compares its properties.
	if err = s.channel.ExchangeDeclarePassive(c.config.Exchange, amqp.ExchangeTopic, false, false, false, false, nil); err == nil {
		_, err = s.declareTopicExchange()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrExchange, err)
	}
	return nil
}
