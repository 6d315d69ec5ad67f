package plan

import (
	"crypto/sha1"
	"encoding/base32"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/crypto/blake2b"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// tunnelName returns the name by which a release's stock agent finds a tunnel's port. have is the port that the tunnel
// has, or zero. It keeps its name while the release is unknown, and if the name is the hash of a spelling that is lost.
//
// The name is empty for a new IPv6 tunnel while the release is unknown. The node then has no port to use it.
func tunnelName(t model.Tunnel, have vswitch.Interface, release model.Release) string {
	if t.Peer.Is4() {
		return ipv4TunnelName(t)
	}
	peer := spelling(t, have)
	early, late := hashedName(t.Type, peer, model.Zed), hashedName(t.Type, peer, model.Release2024_2)
	if release == 0 || have.Name != "" && have.Name != early && have.Name != late {
		return have.Name
	}
	return hashedName(t.Type, peer, release)
}

func ipv4TunnelName(t model.Tunnel) string { return fmt.Sprintf("%s-%x", t.Type, t.Peer.As4()) }

// hashedName is for an IPv6 peer. Both hashes have 20 bytes.
func hashedName(kind model.NetworkType, peer string, release model.Release) string {
	hash := sha1.New()
	if release >= model.Release2024_2 {
		hash, _ = blake2b.New(sha1.Size, nil) // It fails only for a size or a key that is too long.
	}
	hash.Write([]byte(peer))
	return (string(kind) + "-" + strings.ToLower(base32.StdEncoding.EncodeToString(hash.Sum(nil))))[:vswitch.MaxDeviceName]
}

// spelling returns a peer's address as its port has it. The stock agent takes it from the peer's configuration as it is.
func spelling(t model.Tunnel, have vswitch.Interface) string {
	if peer, err := netip.ParseAddr(have.Options["remote_ip"]); err == nil && peer == t.Peer {
		return have.Options["remote_ip"]
	}
	return t.Peer.String()
}

// peerPorts are the ports of one tunnel. A stock agent that is upgraded to 2024.2 leaves two, of which Open vSwitch has
// opened one.
type peerPorts struct {
	// name is the one that the tunnel's port should have. named has it, and old is open under another. Either may be zero.
	name       string
	named, old vswitch.Interface
}

func (p *Plan) portsOf(tunnel model.Tunnel) (ports peerPorts) {
	var best vswitch.Interface
	for name := range p.tunnels.names[tunnel] {
		if iface := p.state.Interfaces[name]; iface.Supersedes(best) {
			best = iface
		}
	}
	ports.name = tunnelName(tunnel, best, p.state.Release)
	ports.named = p.state.Interfaces[ports.name]
	for name := range p.tunnels.names[tunnel] {
		if iface := p.state.Interfaces[name]; name != ports.name && iface.OFPort > ports.old.OFPort {
			ports.old = iface
		}
	}
	return ports
}

// deafKey is an in_key that no packet has, since none has more than 32 bits.
const deafKey = "4294967296"

// rename takes one step in replacing a tunnel's port by one of the right name. Open vSwitch refuses a port that would
// receive the same packets as another, even as one that the same transaction deletes. So the new port first only sends,
// and at each step one of the two receives. The rows alone say which step is next.
func (p *Plan) rename(rows *vswitch.Rows, tunnel model.Tunnel, ports peerPorts) {
	// An earlier agent's flows, which send by the old port, stay until then.
	if !p.state.TunnelsSynced {
		return
	}
	next := p.tunnelSpec(tunnel, ports.name, ports.old)
	switch {
	case ports.named.OFPort == 0:
		next.Options["in_key"] = deafKey
		p.tunnels.names.Add(ports.name, tunnel)
		p.tunnels.made.Add(tunnel)
	case ports.named.Options["in_key"] != deafKey:
		rows.RemovedPorts = append(rows.RemovedPorts, ports.old.Name)
	case ports.old.Options["local_ip"] != "":
		// The flows now send by the new port. The old one goes on receiving, for any local address.
		next.Name = ports.old.Name
		delete(next.Options, "local_ip")
	default:
		// The new port, which names the local address, now gets the packets.
	}
	rows.Ports = append(rows.Ports, next)
}
