package strongswan

import (
	"context"
	"regexp"
	"slices"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Status is what charon has.
type Status struct {
	// Tunnels are by the names of their connections.
	Tunnels map[string]Tunnel
	// carried names the connections that are up over each IKE association, by its number. Those to one peer may share one.
	carried map[string][]string
}

// Tunnel is the state of one connection.
type Tunnel struct {
	// Up says that it has an association that carries traffic.
	Up bool
	// trap numbers the policy that holds traffic back and has the tunnel brought up. It is empty if there is none.
	trap string
}

// Loaded reports whether the kernel has policies for the connection.
func (t Tunnel) Loaded() bool { return t.Up || t.trap != "" }

// Status asks charon.
func (d Daemon) Status(ctx context.Context, ns *netns.Namespace) (Status, error) {
	printed, err := d.stroke(ctx, ns, "status")
	return parseStatus(printed), err
}

// An IKE association is printed as NAME[NUMBER], and is followed by those that it has set up, as NAME{NUMBER}.
var associationLine = regexp.MustCompile(`(?m)^ *([^\s{[]+)(?:\[(\d+)\]:|\{(\d+)\}: +(ROUTED|INSTALLED|UPDATING|REKEYING),)`)

func parseStatus(printed string) Status {
	status := Status{map[string]Tunnel{}, map[string][]string{}}
	var ike string
	for _, match := range associationLine.FindAllStringSubmatch(printed, -1) {
		name, ikeNumber, number, state := match[1], match[2], match[3], match[4]
		tunnel := status.Tunnels[name]
		switch {
		case ikeNumber != "":
			ike, status.carried[ikeNumber] = ikeNumber, nil
			continue
		case state == "ROUTED":
			tunnel.trap = number
		default:
			tunnel.Up = true
			status.carried[ike] = append(status.carried[ike], name)
		}
		status.Tunnels[name] = tunnel
	}
	return status
}

// obsolete returns the associations that changes call for closing, as stroke names them, and the unchanged connections that
// are not up. An IKE association stays only if it carries an unchanged tunnel: its name is that of whichever connection
// came first, and one that is being negotiated does not say what it will carry.
func (s Status) obsolete(changes map[string]model.Action) (associations, interrupted []string) {
	var tunnels []string
	for _, name := range set.Sorted(changes) {
		if changes[name] != model.Add {
			tunnels = append(tunnels, name+"{*}")
		}
	}
	if tunnels == nil {
		return nil, nil
	}
	for _, ike := range set.Sorted(s.carried) {
		if !slices.ContainsFunc(s.carried[ike], func(name string) bool { return changes[name] == "" }) {
			associations = append(associations, "["+ike+"]")
		}
	}
	for _, name := range set.Sorted(s.Tunnels) {
		if changes[name] == "" && !s.Tunnels[name].Up && associations != nil {
			interrupted = append(interrupted, name)
		}
	}
	return append(associations, tunnels...), interrupted
}
