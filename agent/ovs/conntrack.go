package ovs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"shunt/agent/model"
)

// Conntrack is the connection table of a bridge's datapath, as ovs-vswitchd gives access to it.
type Conntrack struct {
	switchd *Switchd
	// Connections are flushed through the bridge, because in OVS 3.1.0 dpctl/flush-conntrack cannot be told a datapath.
	bridge   string
	datapath string
}

// Conntrack returns the connection table behind a bridge.
func (s *Switchd) Conntrack(bridge string, datapath model.Datapath) Conntrack {
	return Conntrack{switchd: s, bridge: bridge, datapath: fmt.Sprintf("%s@ovs-%[1]s", datapath)}
}

// Connection is one entry, named by its first packet.
type Connection struct {
	Zone                model.LocalVLAN
	Source, Destination netip.Addr
	protocol            string
	// rest has the ports, or ICMP's id, type and code, as a dump prints them.
	rest string
}

var dumpedConnection = regexp.MustCompile(`^(\w+),orig=\(src=([^,]+),dst=([^,)]+)([^)]*)\).*?,zone=(\d+)`)

// Dump returns the connections of a zone, or of all but zone 0 if that is given.
func (c Conntrack) Dump(ctx context.Context, zone model.LocalVLAN) ([]Connection, error) {
	args := []string{c.datapath}
	if zone != 0 {
		args = append(args, zoneArgument(zone))
	}
	dump, err := c.switchd.Call(ctx, "dpctl/dump-conntrack", args...)
	if err != nil {
		return nil, fmt.Errorf("list the connections: %w", err)
	}
	var all []Connection
	for line := range strings.Lines(dump) {
		if match := dumpedConnection.FindStringSubmatch(line); match != nil {
			source, sourceErr := netip.ParseAddr(match[2])
			destination, destinationErr := netip.ParseAddr(match[3])
			zone, zoneErr := strconv.ParseUint(match[5], 10, 16)
			if err := errors.Join(sourceErr, destinationErr, zoneErr); err != nil {
				return nil, fmt.Errorf("read the connection %q: %w", line, err)
			}
			all = append(all, Connection{model.LocalVLAN(zone), source, destination, match[1], match[4]})
		}
	}
	return all, nil
}

// FlushZone deletes the connections of a zone.
func (c Conntrack) FlushZone(ctx context.Context, zone model.LocalVLAN) error {
	if _, err := c.switchd.ofctl(ctx, nil, "ct-flush-zone", c.switchd.socket(c.bridge), strconv.Itoa(int(zone))); err != nil {
		return fmt.Errorf("flush conntrack zone %d: %w", zone, err)
	}
	return nil
}

// lacksFlush matches what an ovs-ofctl, and what an ovs-vswitchd, from before OVS 3.1 say to ct-flush.
var lacksFlush = regexp.MustCompile(`unknown command|OFPBRC_BAD_SUBTYPE`)

// FlushAddress deletes a zone's connections from and to addr.
func (c Conntrack) FlushAddress(ctx context.Context, zone model.LocalVLAN, addr netip.Addr) error {
	var err error
	for _, end := range []string{"src", "dst"} {
		if err == nil {
			_, err = c.switchd.ofctl(ctx, nil, "ct-flush", c.switchd.socket(c.bridge), zoneArgument(zone), addressField(end, addr))
		}
	}
	if err != nil && lacksFlush.MatchString(err.Error()) {
		err = c.flushOneByOne(ctx, zone, addr)
	}
	if err != nil {
		return fmt.Errorf("flush the connections of %s in zone %d: %w", addr, zone, err)
	}
	return nil
}

func (c Conntrack) flushOneByOne(ctx context.Context, zone model.LocalVLAN, addr netip.Addr) error {
	connections, err := c.Dump(ctx, zone)
	if err != nil {
		return err
	}
	for _, connection := range connections {
		if connection.Source != addr && connection.Destination != addr {
			continue
		}
		_, err := c.switchd.Call(ctx, "dpctl/flush-conntrack", c.datapath, zoneArgument(zone), connection.tuple())
		if errors.Is(err, ErrRefused) {
			_, err = c.switchd.Call(ctx, "dpctl/flush-conntrack", zoneArgument(zone), connection.tuple())
		}
		// The connection may have ended since the dump.
		if err != nil && !strings.Contains(err.Error(), "No such file") {
			return err
		}
	}
	return nil
}

var (
	// dumpedProtocols has the protocols that a dump gives by name.
	dumpedProtocols = map[string]string{
		"icmp": "1", "igmp": "2", "tcp": "6", "udp": "17", "dccp": "33", "icmpv6": "58", "sctp": "132", "udplite": "136",
	}
	tupleFields = strings.NewReplacer(
		",sport=", ",ct_tp_src=", ",dport=", ",ct_tp_dst=", ",id=", ",icmp_id=", ",type=", ",icmp_type=", ",code=", ",icmp_code=")
)

func (c Connection) tuple() string {
	protocol, named := dumpedProtocols[c.protocol]
	if !named {
		protocol = c.protocol
	}
	return fmt.Sprintf("%s,%s,ct_nw_proto=%s%s",
		addressField("src", c.Source), addressField("dst", c.Destination), protocol, tupleFields.Replace(c.rest))
}

func addressField(end string, addr netip.Addr) string {
	if addr.Is6() {
		return fmt.Sprintf("ct_ipv6_%s=%s", end, addr)
	}
	return fmt.Sprintf("ct_nw_%s=%s", end, addr)
}

func zoneArgument(zone model.LocalVLAN) string { return fmt.Sprint("zone=", zone) }
