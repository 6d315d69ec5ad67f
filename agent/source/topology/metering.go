package topology

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"

	"shunt/agent/model"
)

// MeteringLabel counts IPv4 traffic between routers' guests and the external network.
type MeteringLabel struct {
	Name string `yaml:"name"`
	// Routers are those that it counts on. Without any it is shared, and counts on all.
	Routers []string       `yaml:"routers,omitempty,flow"`
	Rules   []MeteringRule `yaml:"rules,omitempty"`
}

// MeteringRule is a model.MeteringRule.
type MeteringRule struct {
	Direction   model.Direction `yaml:"direction"`
	Source      Prefix          `yaml:"source,omitempty"`
	Destination Prefix          `yaml:"destination,omitempty"`
	Excluded    bool            `yaml:"excluded,omitempty"`
}

// maxMeteringLabels bounds the work of giving every router every shared label.
const maxMeteringLabels = 256

func (c *checker) meteringLabels(f *File) {
	if len(f.MeteringLabels) > maxMeteringLabels {
		c.add("metering_labels", "has more than %d entries", maxMeteringLabels)
		return
	}
	routers := map[string]*Router{}
	for i := range f.Routers {
		routers[f.Routers[i].Name] = &f.Routers[i]
	}
	for i, label := range f.MeteringLabels {
		at := path("metering_labels").index(i)
		c.declare("metering label", label.Name, at)
		for j, name := range label.Routers {
			refer(c, routers, "routers", name, at.key("routers").index(j))
		}
		for j, rule := range label.Rules {
			at := at.key("rules").index(j)
			if rule.Direction != model.Ingress && rule.Direction != model.Egress {
				c.add(at.key("direction"), "must be ingress or egress")
			}
			if rule.Source.Addr().Is6() || rule.Destination.Addr().Is6() {
				c.add(at, "has an IPv6 prefix, but only IPv4 is metered")
			}
		}
	}
}

// MeteredRouters returns the routers of a checked file that have labels, on whichever node.
func (f *File) MeteredRouters() (routers []model.MeteredRouter) {
	labels := make([]model.MeteringLabel, len(f.MeteringLabels))
	for i, written := range f.MeteringLabels {
		labels[i] = model.MeteringLabel{ID: model.LabelID(derivedID(written.Name)), Name: model.Name(written.Name), Shared: len(written.Routers) == 0}
		for _, rule := range written.Rules {
			labels[i].Rules = append(labels[i].Rules, model.MeteringRule{
				Direction: rule.Direction, Source: rule.Source.Prefix, Destination: rule.Destination.Prefix, Excluded: rule.Excluded,
			})
		}
	}
	for _, r := range f.Routers {
		router := model.MeteredRouter{ID: model.RouterID(r.Name), Distributed: r.Distributed}
		if r.Gateway != nil {
			router.Gateway = f.routerPort(r.gatewayLeg()).ID
		}
		for i, label := range labels {
			if label.Shared || slices.Contains(f.MeteringLabels[i].Routers, r.Name) {
				router.Labels = append(router.Labels, label)
			}
		}
		if router.Labels != nil {
			routers = append(routers, router)
		}
	}
	return routers
}

// MeteringSource feeds a metering agent from a topology file.
type MeteringSource struct {
	*loader
	reloads <-chan os.Signal
	latest  atomic.Pointer[meteringState]
}

type meteringState struct {
	routers  []model.MeteredRouter
	revision uint64
}

// NewMeteringSource reads the topology at path for the node called host. Run reads it again on each signal in reloads.
func NewMeteringSource(path, host string, reloads <-chan os.Signal, log *slog.Logger) (*MeteringSource, error) {
	loader, err := newLoader(path, host, log)
	if err != nil {
		return nil, err
	}
	s := &MeteringSource{loader: loader, reloads: reloads}
	s.publish()
	return s, nil
}

func (s *MeteringSource) publish() {
	s.latest.Store(&meteringState{s.file.MeteredRouters(), s.revision})
}

// Run calls changed for each later good version of the file until ctx ends, and then returns nil.
func (s *MeteringSource) Run(ctx context.Context, changed func()) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.reloads:
			if s.reload() {
				s.publish()
				changed()
			}
		}
	}
}

// Routers returns those of all nodes.
func (s *MeteringSource) Routers(context.Context, bool) ([]model.MeteredRouter, uint64, error) {
	state := s.latest.Load()
	return state.routers, state.revision, nil
}
