package punt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime/debug"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/backoff"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
	"shunt/flows"
)

const (
	// maxPerPort and maxPerService bound the packets that wait for their answers.
	maxPerPort, maxPerService = 64, 4096

	minRedial, maxRedial = 50 * time.Millisecond, time.Second
)

// Channel hands the packets of the integration bridge to services. It is safe for concurrent use.
type Channel struct {
	services map[flows.Punt]*service
	log      *slog.Logger

	// mu guards down, and all that changes in the services.
	mu sync.Mutex
	// down says why no packets arrive.
	down error
}

type service struct {
	Service
	spec  Spec
	ports map[model.OFPort]*model.Port
	// waiting counts each port's packets that are being answered, and allWaiting their sum.
	waiting    map[model.OFPort]int
	allWaiting int

	outcomes    map[admin.PacketOutcome]uint64
	lastFailure string
}

// NewChannel returns the channel for those extensions that are services, or nil if none is.
func NewChannel(extensions []plan.Extension, log *slog.Logger) *Channel {
	c := &Channel{services: map[flows.Punt]*service{}, log: log, down: errors.New("the agent has not connected to the bridge yet")}
	for _, extension := range extensions {
		if e, ok := extension.(Service); ok {
			s := &service{
				Service: e, spec: e.Spec(),
				ports: map[model.OFPort]*model.Port{}, waiting: map[model.OFPort]int{}, outcomes: map[admin.PacketOutcome]uint64{},
			}
			for _, outcome := range admin.PacketOutcomes {
				s.outcomes[outcome] = 0
			}
			c.services[s.spec.Punt] = s
		}
	}
	if len(c.services) == 0 {
		return nil
	}
	return c
}

// Run serves a bridge until ctx ends.
func (c *Channel) Run(ctx context.Context, switchd *ovs.Switchd, bridge string) {
	delays := backoff.Backoff{Min: minRedial, Max: maxRedial}
	for {
		conn, err := switchd.DialPackets(ctx, bridge, 0)
		c.setDown(err)
		if err == nil {
			delays.Reset()
			// The loop ends every connection when it replaces the flows, so only one that cannot be made again is a fault.
			c.log.Debug("the connection for guests' packets has ended", "error", c.serve(ctx, conn))
		}
		if !delays.Wait(ctx) {
			return
		}
	}
}

func (c *Channel) setDown(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.down = err
}

func (c *Channel) serve(ctx context.Context, conn *ovs.PacketConn) error {
	var answers sync.WaitGroup
	defer answers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, conn.Close)
	for {
		packet, err := conn.Read()
		if err != nil {
			return err
		}
		s := c.services[packet.Table.Punt()]
		if s == nil {
			continue
		}
		if port := c.admit(s, packet.Port); port != nil {
			answers.Go(func() {
				outcome, err := c.answer(ctx, conn, s, port, packet)
				if err != nil {
					c.log.Debug("a packet gets no answer", "extension", s.spec.Name, "port", port.ID, "error", err)
				}
				c.finish(s, packet.Port, outcome, err)
			})
		}
	}
}

// admit returns the port that has sent a packet, or nil if the packet is dropped.
func (c *Channel) admit(s *service, number model.OFPort) *model.Port {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case s.ports[number] == nil:
		s.outcomes[admin.PacketIgnored]++
		return nil
	case s.waiting[number] == maxPerPort || s.allWaiting == maxPerService:
		s.outcomes[admin.PacketThrottled]++
		return nil
	}
	s.waiting[number]++
	s.allWaiting++
	return s.ports[number]
}

func (c *Channel) answer(ctx context.Context, conn *ovs.PacketConn, s *service, port *model.Port, packet ovs.PacketIn) (outcome admin.PacketOutcome, err error) {
	// No guest may end the agent by finding a fault in a parser.
	defer func() {
		if cause := recover(); cause != nil {
			outcome, err = admin.PacketFailed, fmt.Errorf("panic: %v", cause)
			c.log.Error("a packet has caused a panic", "extension", s.spec.Name, "port", port.ID, "error", cause, "stack", string(debug.Stack()))
		}
	}()
	frames, err := s.Answer(ctx, port, packet.Frame)
	switch {
	case errors.Is(err, ErrMalformed):
		return admin.PacketMalformed, err
	case err != nil:
		return admin.PacketFailed, err
	case len(frames) == 0 || !c.stillAt(s, port.ID, packet.Port):
		return admin.PacketIgnored, nil
	}
	for _, frame := range frames {
		if err := conn.Send(packet.Port, frame); err != nil {
			return admin.PacketFailed, fmt.Errorf("send the answer: %w", err)
		}
	}
	return admin.PacketAnswered, nil
}

// stillAt keeps a slow answer from another port that has got the number since.
func (c *Channel) stillAt(s *service, id model.PortID, number model.OFPort) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return s.ports[number] != nil && s.ports[number].ID == id
}

func (c *Channel) finish(s *service, number model.OFPort, outcome admin.PacketOutcome, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	set.Store(s.waiting, number, s.waiting[number]-1, s.waiting[number] > 1)
	s.allWaiting--
	s.outcomes[outcome]++
	if outcome == admin.PacketFailed {
		s.lastFailure = err.Error()
	}
}

func (c *Channel) status() (services []admin.Service) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, punt := range set.Sorted(c.services) {
		s := c.services[punt]
		status := admin.Service{Name: s.spec.Name, Ports: len(s.ports), Packets: maps.Clone(s.outcomes), LastFailure: s.lastFailure}
		if c.down != nil {
			status.Error = c.down.Error()
		}
		services = append(services, status)
	}
	return services
}
