package admin

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
)

// ErrNoSuchPort is returned by FindPort when nothing matches.
var ErrNoSuchPort = errors.New("no such port on this node")

// PortForms says what FindPort takes.
const PortForms = "a name, an id, the start of one, an address or a device"

// FindPort returns the port that an operator means by text: its id, its device, one of its addresses, its MAC, its name,
// or the start of its id, in that order. If several match, the error lists them.
func FindPort(ports []Port, text string) (Port, error) {
	addr, _ := netip.ParseAddr(text)
	mac, macErr := model.ParseMAC(text)
	return finder[Port]{
		kind: "port", absent: ErrNoSuchPort, forms: PortForms,
		identify: func(p Port) (string, model.Name) { return string(p.ID), p.Name },
		aliases: []func(Port) bool{
			func(p Port) bool { return p.Device == text },
			func(p Port) bool { return slices.Contains(p.Addresses, addr) },
			func(p Port) bool { return macErr == nil && p.MAC == mac },
		},
		detail: func(p Port) string {
			if p.Network == "" {
				return ", device " + p.Device
			}
			return fmt.Sprintf(", device %s, network %s", p.Device, model.Label(p.Network, p.NetworkName))
		},
	}.find(ports, text)
}

// FindRouter is FindPort for a router, which has only an id and a name.
func FindRouter(routers []Router, text string) (Router, error) {
	return findNamed("router", routers, text, func(r Router) (string, model.Name) { return string(r.ID), r.Name })
}

// FindNetwork is FindRouter for the networks that the ports are on.
func FindNetwork(ports []Port, text string) (model.NetworkID, error) {
	var networks []Port
	for _, p := range ports {
		if p.Network != "" && !slices.ContainsFunc(networks, func(q Port) bool { return q.Network == p.Network }) {
			networks = append(networks, p)
		}
	}
	found, err := findNamed("network", networks, text, func(p Port) (string, model.Name) { return string(p.Network), p.NetworkName })
	return found.Network, err
}

func findNamed[T any](kind string, all []T, text string, identify func(T) (string, model.Name)) (T, error) {
	return finder[T]{
		kind: kind, absent: fmt.Errorf("no such %s on this node", kind), forms: "a name, an id or the start of one",
		identify: identify, detail: func(T) string { return "" },
	}.find(all, text)
}

// finder looks for one kind of object.
type finder[T any] struct {
	kind, forms string
	absent      error
	identify    func(T) (id string, name model.Name)
	// aliases are tried in their order, after the id.
	aliases []func(T) bool
	// detail follows the label of a candidate.
	detail func(T) string
}

// telling is the length from which the start of an id is no longer matched by a name by chance, as "db" might be.
const telling = 8

// find lets no tenant's name stand for what an operator would take for an id or an address.
func (f finder[T]) find(all []T, text string) (none T, _ error) {
	_, addrErr := netip.ParseAddr(text)
	_, macErr := model.ParseMAC(text)
	byID := func(o T) bool { id, _ := f.identify(o); return id == text }
	byStart := func(o T) bool { id, _ := f.identify(o); return strings.HasPrefix(id, text) }
	byName := func(o T) bool { _, name := f.identify(o); return addrErr != nil && macErr != nil && name.Is(text) }
	last := []func(T) bool{byName, byStart}
	if len(text) >= telling {
		slices.Reverse(last)
	}
	for _, matches := range slices.Concat([]func(T) bool{byID}, f.aliases, last) {
		found := slices.DeleteFunc(slices.Clone(all), func(o T) bool { return text == "" || !matches(o) })
		if len(found) == 1 {
			return found[0], nil
		}
		if len(found) > 1 {
			var list strings.Builder
			for _, o := range found {
				fmt.Fprintf(&list, "\n  %s%s", model.Label(f.identify(o)), f.detail(o))
			}
			return none, fmt.Errorf("%q matches %d %ss; name one by its id:%s", text, len(found), f.kind, &list)
		}
	}
	return none, fmt.Errorf("%q: %w; give %s from shunt status", text, f.absent, f.forms)
}
