package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/oslo"
)

// AgentState is a heartbeat. Binary names the stock agent, because that is what monitoring looks for.
type AgentState struct {
	Binary           string         `json:"binary"`
	Type             string         `json:"agent_type"`
	Host             string         `json:"host"`
	Topic            string         `json:"topic"`
	AvailabilityZone string         `json:"availability_zone,omitempty"`
	Configurations   map[string]any `json:"configurations"`
	// ResourceVersions makes a newer server go on pushing objects in the versions that this agent reads.
	ResourceVersions map[Resource]string `json:"resource_versions,omitempty"`
	StartFlag        bool                `json:"start_flag,omitempty"`
	// UUID lets an operator find one heartbeat in the logs of both ends.
	UUID string `json:"uuid"`
}

// Keep holds the connection up until ctx ends, or until the server turns out to be too old. It calls resync as beat does,
// and refresh as poll does.
func (c *Client) Keep(ctx context.Context, state func() AgentState, resync func(), refresh func(routine bool)) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tasks.Go(func() { c.conn.Run(ctx) })
	tasks.Go(func() { c.poll(ctx, func() bool { return c.Status().Connected }, refresh) })
	return c.beat(ctx, state, resync)
}

// beat sends heartbeats until ctx ends. It calls resync as soon as the first is answered. It does so again, after a
// random delay, on each new connection and whenever the server had taken the agent for dead: either way, messages may
// have been missed. Heartbeats do not wait, because the server moves the routers of an agent that stays silent.
func (c *Client) beat(ctx context.Context, state func() AgentState, resync func()) error {
	var (
		started, missed bool
		answered        time.Time
		due, resyncDue  <-chan time.Time
		retries         = backoff.Backoff{Min: time.Second, Max: 5 * time.Second}
		resyncs         = newResyncPace(c.Settings.ReportInterval)
	)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-c.conn.Connected():
			missed = true
		case <-due:
		case <-resyncDue:
			// Begun in a new outage, the fleet's resyncs would all wait for its end. So they are scheduled anew then.
			if resyncDue, missed = nil, !c.Status().Connected; !missed {
				resync()
			}
			continue
		}
		if !c.healthy() {
			due = time.After(retries.Min)
			continue
		}
		var (
			verdict string
			err     error
		)
		if !started {
			err = c.admitServer(ctx)
		}
		if err == nil {
			heartbeat := state()
			heartbeat.StartFlag = !started
			if c.Settings.Report != nil {
				heartbeat.Configurations["shunt"] = c.Settings.Report()
			}
			verdict, err = c.ReportState(ctx, heartbeat)
		}
		if ctx.Err() != nil {
			return nil
		}
		if errors.Is(err, errOldServer) {
			return err
		}
		c.noteHeartbeat(err)
		due = nil
		if errors.Is(err, oslo.ErrDisconnected) {
			continue
		}
		if err != nil {
			// The server says "revived" only once, and this may have been the reply. It takes an agent for dead after
			// two and a half intervals by default. Before that, a resync would only add to the load of a slow server.
			missed = missed || time.Since(answered) > c.Settings.ReportInterval*5/2
			due = time.After(retries.Next())
			continue
		}
		retries.Reset()
		switch {
		case !started:
			c.Log.Info("synchronising with neutron-server", "agent_status", verdict)
			resync()
		case (missed || verdict != "alive") && resyncDue == nil:
			delay := resyncs.next(time.Now())
			c.Log.Info("synchronising with neutron-server", "agent_status", verdict, "delay", delay)
			resyncDue = time.After(delay)
		}
		started, missed, answered = true, false, time.Now()
		if c.Settings.ReportInterval > 0 {
			due = time.After(c.Settings.ReportInterval)
		}
	}
}

// healthy reports whether a heartbeat may be sent, and logs when that changes.
func (c *Client) healthy() bool {
	if c.Settings.Health == nil {
		return true
	}
	err := c.Settings.Health()
	switch {
	case err != nil && !c.withholding:
		c.Log.Error("sending no heartbeats, so that neutron-server takes the agent for dead", "error", err)
	case err == nil && c.withholding:
		c.Log.Info("sending heartbeats again")
	}
	c.withholding = err != nil
	return err == nil
}

const minHeartbeatTimeout = 10 * time.Second

// ReportState returns what the server took the agent for: "new", "alive" or "revived".
func (c *Client) ReportState(ctx context.Context, state AgentState) (verdict string, err error) {
	state.UUID = oslo.NewUUID()
	ctx, cancel := context.WithTimeout(ctx, max(c.Settings.ReportInterval, minHeartbeatTimeout))
	defer cancel()
	err = c.conn.Call(ctx, oslo.Request{Topic: "q-reports-plugin", Method: "report_state", Version: "1.2", Args: map[string]any{
		"agent_state": map[string]AgentState{"agent_state": state},
		"time":        time.Now().UTC().Format("2006-01-02T15:04:05.000000"),
	}}, &verdict)
	if err == nil && c.Settings.LogHeartbeats {
		c.Log.Info("heartbeat", "uuid", state.UUID)
	}
	return verdict, err
}

func (c *Client) noteHeartbeat(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		c.silence = nil
		return
	}
	err = fmt.Errorf("heartbeat: %w", err)
	// The connection logs its own failures.
	if !errors.Is(err, oslo.ErrDisconnected) && (c.silence == nil || c.silence.Error() != err.Error()) {
		c.Log.Warn("neutron-server does not answer; retrying", "error", err)
	}
	c.silence = err
}
