//go:build e2e && soak

package neutron

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/model"
	"shunt/agent/oslo"
	neutronl2 "shunt/agent/source/neutron/l2"
	neutronl3 "shunt/agent/source/neutron/l3"
	"shunt/agent/source/neutron/rpc"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

const (
	fleetSize = 300
	// fleetInterval is the default report_interval. Resyncs are spread over half of it.
	fleetInterval = 30 * time.Second

	fleetBrokerConfig = "listeners.tcp.1 = " + controller.BrokerAddress + "\ndefault_user = lab\ndefault_pass = " + controller.BrokerPassword +
		"\nlog.console = true\nlog.console.level = warning\nlog.file = false\n"
)

// timeline holds when one kind of thing has happened to each host.
type timeline struct {
	mu    sync.Mutex
	times map[string][]time.Time
}

func (l *timeline) note(host string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.times == nil {
		l.times = map[string][]time.Time{}
	}
	l.times[host] = append(l.times[host], time.Now())
}

// since leaves out the hosts that have fewer than count times after start.
func (l *timeline) since(start time.Time, count int) map[string][]time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	found := map[string][]time.Time{}
	for host, times := range l.times {
		if first, _ := slices.BinarySearchFunc(times, start, time.Time.Compare); len(times)-first >= count {
			found[host] = slices.Clone(times[first:])
		}
	}
	return found
}

// fleet is the agents' own sources, half of each kind, without nodes behind them.
type fleet struct {
	site
	// dials and synced are noted by the agents, heartbeats and resyncs by the server.
	dials, synced, heartbeats, resyncs timeline
}

// Each assertion is that agents were not early, so a slow machine can only help it. That the delays also fill their
// window is held by a test of the rpc package.
func TestSoakFleetReturnsSpreadOut(t *testing.T) {
	f := &fleet{site: newBareSite(t)}
	f.Must(f.controller.WriteFile(lab.StateDir+"/rabbitmq.conf", fleetBrokerConfig))
	start := time.Now()
	f.startController()
	for i := range fleetSize / 2 {
		f.addSwitchAgent(fmt.Sprint("compute", i))
		f.addRouterAgent(fmt.Sprint("network", i))
	}
	// This runs before the agents stop, and spares the broker deleting their queues one by one.
	t.Cleanup(func() { f.controller.Broker.KillGroup() })
	f.awaitAll("has synchronised", &f.synced, start, 1)

	outage := time.Now()
	f.controller.Broker.KillGroup()
	dials := f.awaitAll("has dialled three times", &f.dials, outage, 3)
	f.startController()
	heartbeats := f.awaitAll("has sent a heartbeat", &f.heartbeats, outage, 1)
	resyncs := f.awaitAll("has asked the server again", &f.resyncs, outage, 1)
	t.Logf("in the busiest second there were %d first dials, %d first heartbeats and %d resyncs",
		busiestSecond(dials), busiestSecond(heartbeats), busiestSecond(resyncs))

	// Under a third are expected below each mark, which is more than six standard deviations from half.
	f.expectMostWait("to dial after the broker's end", dials, 2*time.Second, func(string) time.Time { return outage })
	for _, kind := range []string{"compute", "network"} {
		ofKind := maps.Clone(resyncs)
		maps.DeleteFunc(ofKind, func(host string, _ []time.Time) bool { return host[:len(kind)] != kind })
		f.expectMostWait("to resync after a heartbeat, on "+kind+" nodes", ofKind, fleetInterval/8,
			func(host string) time.Time { return heartbeats[host][0] })
	}
	for host, times := range dials {
		if second, third := times[1].Sub(times[0]), times[2].Sub(times[1]); second < time.Second || third < 2*time.Second {
			t.Fatalf("%s does not back off: it dials again after %v and %v", host, second, third)
		}
	}
}

func (f *fleet) awaitAll(what string, line *timeline, since time.Time, count int) (times map[string][]time.Time) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), 3*patience)
	defer cancel()
	if err := lab.Await(ctx, func() error {
		times = line.since(since, count)
		return labtest.Equal(len(times), fleetSize)
	}); err != nil {
		f.Fatalf("wait until every agent %s: %v", what, err)
	}
	f.Logf("every agent %s after %v", what, time.Since(since).Round(time.Second))
	return times
}

// expectMostWait fails if half of the hosts have their first time less than mark after their origin.
func (f *fleet) expectMostWait(what string, times map[string][]time.Time, mark time.Duration, origin func(host string) time.Time) {
	f.Helper()
	var waits []time.Duration
	for host := range times {
		waits = append(waits, times[host][0].Sub(origin(host)).Round(time.Millisecond))
	}
	slices.Sort(waits)
	median := waits[len(waits)/2]
	f.Logf("agents wait from %v to %v %s, with a median of %v", waits[0], waits[len(waits)-1], what, median)
	if median < mark {
		f.Errorf("half of the agents wait less than %v %s", mark, what)
	}
}

func busiestSecond(times map[string][]time.Time) (most int) {
	var firsts []time.Time
	for _, ofHost := range times {
		firsts = append(firsts, ofHost[0])
	}
	slices.SortFunc(firsts, time.Time.Compare)
	for i, first := range firsts {
		end, _ := slices.BinarySearchFunc(firsts, first.Add(time.Second), time.Time.Compare)
		most = max(most, end-i)
	}
	return most
}

func (f *fleet) settings(host string) rpc.Settings {
	return rpc.Settings{
		Broker: oslo.Config{TransportURL: controller.TransportURL, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			f.dials.note(host)
			return f.controller.Dial(ctx, network, address)
		}},
		ResponseTimeout: time.Minute, MaxResponseTimeout: 10 * time.Minute, ReportInterval: fleetInterval,
	}
}

// follow runs a source until the test ends, and hands what it says to hear.
func follow[T any](s site, run func(context.Context, chan<- T) error, hear func(context.Context, T)) {
	said := make(chan T)
	s.Background(func(ctx context.Context) {
		defer close(said)
		if err := run(ctx, said); err != nil {
			s.Error(err)
		}
	})
	go func() {
		for word := range said {
			hear(s.Context(), word)
		}
	}()
}

// addSwitchAgent leaves the firewall off, which halves the queues that the broker has to make.
func (f *fleet) addSwitchAgent(host string) {
	source := labtest.Value(neutronl2.New(f.settings(host), model.SwitchSettings{
		Host: host, Firewall: model.NoFirewall,
		Tunnels: model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN}, LocalIP: netip.MustParseAddr("10.91.0.1")},
	}, slog.New(slog.DiscardHandler)))(f)
	source.Notify(model.SwitchEvent{Capabilities: new(model.Capabilities)})
	follow(f.site, source.Run, func(_ context.Context, update model.SwitchUpdate) {
		if update.TunnelsSynced {
			f.synced.note(host)
		}
	})
}

// addRouterAgent lists the routers at the start and when it is told to, as the L3 agent's loop does.
func (f *fleet) addRouterAgent(host string) {
	source := labtest.Value(neutronl3.New(f.settings(host), model.RouterSettings{Host: host}, slog.New(slog.DiscardHandler)))(f)
	list := func(ctx context.Context) {
		if lab.Await(ctx, func() error {
			_, err := source.RouterIDs(ctx)
			return err
		}) == nil {
			f.synced.note(host)
		}
	}
	f.Background(list)
	follow(f.site, source.Run, func(ctx context.Context, notice model.RouterNotice) {
		if notice.FullSync {
			list(ctx)
		}
	})
}

// startController starts the broker, and a server of an empty cloud that answers at once. A real one would take so
// long over each call that it spread the agents out by itself.
func (f *fleet) startController() {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), 2*patience)
	defer cancel()
	f.Must(f.controller.StartBroker(ctx))
	channel := f.amqpChannel()
	f.Must(channel.ExchangeDeclare("neutron", amqp.ExchangeTopic, false, false, false, false, nil))
	for _, topic := range []string{"q-plugin", "q-l3-plugin", "q-reports-plugin"} {
		labtest.Value(channel.QueueDeclare(topic, false, false, false, false, nil))(f)
		f.Must(channel.QueueBind(topic, topic, "neutron", false, nil))
		calls := labtest.Value(channel.Consume(topic, "", true, false, false, false, nil))(f)
		go func() {
			for call := range calls {
				// An agent that gets no answer fails the test by never being in sync.
				_ = f.answer(channel, call.Body)
			}
		}()
	}
}

func (f *fleet) answer(channel *amqp.Channel, body []byte) error {
	var envelope map[string]string
	if err := json.Unmarshal(body, &envelope); err != nil {
		return err
	}
	var call struct {
		Method string
		ID     string `json:"_msg_id"`
		Queue  string `json:"_reply_q"`
		Args   struct {
			Host  string
			State map[string]struct{ Host string } `json:"agent_state"`
		}
	}
	if err := json.Unmarshal([]byte(envelope["oslo.message"]), &call); err != nil {
		return err
	}
	result := "[]"
	switch call.Method {
	case "report_state":
		f.heartbeats.note(call.Args.State["agent_state"].Host)
		result = `"alive"`
	case "tunnel_sync":
		result = `{"tunnels": []}`
		fallthrough
	case "get_router_ids":
		f.resyncs.note(call.Args.Host)
	}
	envelope["oslo.message"] = fmt.Sprintf(`{"_msg_id": %q, "ending": true, "result": %s}`, call.ID, result)
	body, err := json.Marshal(envelope)
	if err != nil {
		return err
	}
	return channel.Publish("", call.Queue, false, false, amqp.Publishing{Body: body})
}
