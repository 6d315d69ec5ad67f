package topology

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"sync"
	"sync/atomic"

	"shunt/agent/model"
)

// SwitchSource feeds an L2 agent from a topology file.
type SwitchSource struct {
	*loader
	node    model.SwitchSettings
	reloads <-chan os.Signal
	// inForce is the loader's file, for other goroutines than Run's.
	inForce atomic.Pointer[File]

	// wake tells Run that events has grown.
	wake   chan struct{}
	mu     sync.Mutex
	events []model.SwitchEvent
}

// NewSwitchSource reads the topology at path for a node. Run reads it again on each signal in reloads.
func NewSwitchSource(path string, node model.SwitchSettings, reloads <-chan os.Signal, log *slog.Logger) (*SwitchSource, error) {
	loader, err := newLoader(path, node.Host, log)
	if err != nil {
		return nil, err
	}
	loader.fits = func(f *File) error {
		if err := f.Fits(node); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		return nil
	}
	if err := loader.fits(loader.file); err != nil {
		return nil, err
	}
	s := &SwitchSource{loader: loader, node: node, reloads: reloads, wake: make(chan struct{}, 1)}
	s.inForce.Store(loader.file)
	return s, nil
}

// Notify tells the source what happened on the node. It never blocks.
func (s *SwitchSource) Notify(event model.SwitchEvent) {
	s.mu.Lock()
	s.events = append(s.events, event)
	s.mu.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *SwitchSource) takeEvents() []model.SwitchEvent {
	s.mu.Lock()
	defer s.mu.Unlock()
	events := s.events
	s.events = nil
	return events
}

// Run sends updates until ctx ends, and then returns nil. The first update answers the first event.
func (s *SwitchSource) Run(ctx context.Context, updates chan<- model.SwitchUpdate) error {
	var (
		sent    switchState
		started bool
	)
	wanted := s.file.switchState(s.node)
	plugged := map[model.PortID]bool{}
	for {
		reloaded := false
		select {
		case <-ctx.Done():
			return nil
		case <-s.reloads:
			if reloaded = s.reload(); reloaded {
				wanted = s.file.switchState(s.node)
				s.inForce.Store(s.file)
			}
		case <-s.wake:
		}
		events := s.takeEvents()
		asked := trackPorts(plugged, events)
		first := !started && len(events) > 0
		started = started || first
		if !started || !first && !reloaded && len(asked) == 0 {
			continue
		}

		update := wanted.since(sent)
		for id := range plugged {
			if asked[id] || !reflect.DeepEqual(sent.ports[id], wanted.ports[id]) {
				update.Ports[id] = wanted.ports[id]
			}
		}
		update.Revision = s.revision
		select {
		case updates <- update:
			sent = wanted
		case <-ctx.Done():
			return nil
		}
	}
}

// trackPorts brings plugged up to date, and returns the ports that the agent has asked for.
func trackPorts(plugged map[model.PortID]bool, events []model.SwitchEvent) map[model.PortID]bool {
	asked := map[model.PortID]bool{}
	for _, event := range events {
		for id, state := range event.Ports {
			switch state {
			case model.PortPlugged:
				plugged[id], asked[id] = true, true
			case model.PortUnplugged:
				delete(plugged, id)
				delete(asked, id)
			}
		}
	}
	return asked
}

// since returns the update that turns old into s, but for the ports: only those that are plugged are answered.
func (s switchState) since(old switchState) model.SwitchUpdate {
	update := model.SwitchUpdate{
		Ports:         map[model.PortID]*model.Port{},
		Groups:        changes(old.groups, s.groups),
		AddressSets:   changes(old.addressSets, s.addressSets),
		Forwarding:    changes(old.forwarding, s.forwarding),
		Tunnels:       changes(old.tunnels, s.tunnels),
		Synced:        true,
		TunnelsSynced: true,
	}
	if !reflect.DeepEqual(old.dvrMACs, s.dvrMACs) {
		update.DVRMACs = s.dvrMACs
	}
	if old.release != s.release {
		update.Release = s.release
	}
	return update
}

// changes returns the entries of now that are new or differ from old, and the zero value for those that are gone.
func changes[K comparable, V any](old, now map[K]V) map[K]V {
	changed := map[K]V{}
	for key, value := range now {
		if before, existed := old[key]; !existed || !reflect.DeepEqual(before, value) {
			changed[key] = value
		}
	}
	for key := range old {
		if gone, exists := now[key]; !exists {
			changed[key] = gone
		}
	}
	return changed
}
