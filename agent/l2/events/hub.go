// Package events tells of the connections that open and the packets that are dropped: to "shunt watch", and to the log
// that Neutron's logging API asks for.
//
// Only a port that is watched or logged has flows that send packets here, and an entry that makes the fast path do so.
// Both limit each port by itself, so that a flood is dropped in the kernel and takes nothing from other ports. The
// packets never meet the agent's loop.
package events

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/backoff"
	"shunt/agent/frame"
	"shunt/agent/model"
	"shunt/agent/netlog"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/flows"
)

const minRedial, maxRedial = 10 * time.Millisecond, 250 * time.Millisecond

// Hub hands packets to those who want them. It is safe for concurrent use.
type Hub struct {
	log *slog.Logger
	// limit is for each port and kind of event.
	limit vswitch.Meter
	// writer is nil without the extension log.
	writer *netlog.Writer[sender]
	// changed tells the loop that a watcher has come or gone.
	changed chan struct{}
	joining chan *watcher

	mu sync.Mutex
	observed
	names    model.Names
	watchers []*watcher
	// version counts the changes to watchers.
	version uint64
}

// observed is never changed in place.
type observed struct {
	// ports has those that are logged or watched.
	ports map[model.OFPort]*subject
	sets  policy.Sets
}

// sender is a share of a limit.
type sender struct {
	port model.PortID
	// dropped is empty for the connections that open.
	dropped model.Direction
	// counts is set for the events that only count others.
	counts bool
}

// NewHub returns a hub that nobody watches. settings is nil without the extension log.
func NewHub(settings *model.NetworkLogSettings, output netlog.Output, log *slog.Logger) *Hub {
	h := &Hub{log: log, changed: make(chan struct{}, 1), joining: make(chan *watcher)}
	rate, burst := model.MinLogRate, model.MinLogBurst
	if settings != nil {
		h.writer, rate, burst = netlog.NewWriter[sender](*settings, output, log), settings.RateLimit, settings.BurstLimit
	}
	// The writer takes a burst at once, and lets another wait.
	h.limit = vswitch.Meter{Rate: uint32(rate), Burst: uint32(2 * burst)}
	return h
}

// Changed says when the loop has to make a pass.
func (h *Hub) Changed() <-chan struct{} { return h.changed }

// SetNames takes those that events are to have.
func (h *Hub) SetNames(names model.Names) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.names = names
}

func (h *Hub) observe(o observed) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.observed = o
}

// Status returns nil without the extension log.
func (h *Hub) Status() *admin.NetworkLog {
	if h.writer == nil {
		return nil
	}
	status := h.writer.Status()
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.ports {
		if len(s.logs()) > 0 {
			status.Ports++
		}
	}
	return &status
}

// Run serves the node until ctx ends.
func (h *Hub) Run(ctx context.Context, node Node) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if h.writer != nil {
		tasks.Go(func() { h.writer.Run(ctx) })
	}
	tasks.Go(func() { h.followCounters(ctx, node) })
	// The loop ends every connection when it replaces the flows.
	for delays := (backoff.Backoff{Min: minRedial, Max: maxRedial}); ; {
		conn, err := node.Switchd.DialPackets(ctx, node.Bridge, flows.ReportController)
		if err == nil {
			delays.Reset()
			err = h.serve(ctx, conn)
		}
		h.log.Debug("the connection for events has ended", "error", err)
		if !delays.Wait(ctx) {
			return
		}
	}
}

func (h *Hub) serve(ctx context.Context, conn *ovs.PacketConn) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, conn.Close)()
	for {
		packet, err := conn.Read()
		if err != nil {
			return err
		}
		start := packet.Frame[:min(len(packet.Frame), flows.ReportedBytes)]
		h.tell(flows.ReportOf(packet.Table, packet.Port, packet.Registers), slices.Clone(start), false)
	}
}

// Opened takes a connection that has opened in the fast path.
func (h *Hub) Opened(first model.FirstPacket) {
	h.tell(flows.Report{Port: first.Port, Direction: first.Direction}, first.Frame, true)
}

func (h *Hub) tell(report flows.Report, bytes []byte, fast bool) {
	h.mu.Lock()
	s, sets, names, watchers := h.ports[report.Port], h.sets, h.names, h.watchers
	h.mu.Unlock()
	if s == nil {
		return
	}
	headers := frame.Parse(bytes)
	packet := headers.Packet()
	from, event := sender{port: s.id}, eventOf(headers, packet)
	event.Port, event.PortName, event.Direction, event.Fast = s.id, names.Ports[s.id], report.Direction, fast
	var allowing policy.Rules
	if event.Verdict = admin.Allowed; report.Reason == "" {
		allowing = allowingRules(s.rules().Rules(report.Direction), packet, sets)
	} else if from.dropped, event.Verdict, event.Reason = report.Direction, admin.Dropped, report.Reason; s.port == nil {
		event.Reason = model.DropUnbound
	}
	if len(allowing) > 0 {
		event.Rule, event.Group, event.GroupName = allowing[0].ID, allowing[0].Group, names.Groups[allowing[0].Group]
	}
	s.nameFirewallRule(&event, report, packet)

	if logs := logsFor(s.logs(), event.Verdict, allowing); len(logs) > 0 && h.writer != nil {
		h.writer.Add(from, func() string { return netlog.SecurityGroupMessage(report.Reason == "", logs, s.id, headers) })
	}
	for _, w := range watchers {
		if w.admits(event, packet) {
			w.add(from, event)
		}
	}
}

// allowingRules returns the first rule of each group that allows a packet.
func allowingRules(rules policy.Rules, packet policy.Packet, sets policy.Sets) (allowing policy.Rules) {
	for _, rule := range rules {
		if (len(allowing) == 0 || allowing[len(allowing)-1].Group != rule.Group) && rule.Matches(packet, sets) {
			allowing = append(allowing, rule)
		}
	}
	return allowing
}

func logsFor(logs []model.Log, verdict admin.Verdict, allowing policy.Rules) []model.Log {
	return slices.DeleteFunc(slices.Clone(logs), func(log model.Log) bool {
		if verdict == admin.Dropped {
			return !log.Dropped
		}
		return !log.Accepted || log.Group != "" && !slices.ContainsFunc(allowing, func(rule policy.Rule) bool { return rule.Group == log.Group })
	})
}

func eventOf(h frame.Headers, p policy.Packet) admin.Event {
	event := admin.Event{
		Time: time.Now(), SourceMAC: p.SourceMAC, DestinationMAC: p.DestinationMAC, Protocol: p.Protocol.Name(),
		Source: p.Source.Addr(), Destination: p.Destination.Addr(), SourcePort: p.Source.Port(), DestinationPort: p.Destination.Port(),
	}
	switch {
	case h.ARP != nil:
		event.Protocol = "arp"
	case !event.Source.IsValid():
		event.Protocol = fmt.Sprintf("0x%04x", uint16(h.EtherType))
	case p.Protocol == model.AnyProtocol:
		event.Protocol = "0"
	case h.IsICMP() && h.Transport != nil:
		event.ICMPType, event.ICMPCode = &p.ICMPType, &p.ICMPCode
	}
	return event
}
