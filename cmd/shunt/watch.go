package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/model"
)

func watchCommand() *cli.Command {
	return &cli.Command{
		Name:  "watch",
		Usage: "show each connection that opens and each packet that is dropped, with its rule or its reason",
		Description: "It runs until it is interrupted. Each port shows about 100 events of each kind a second, and a line says how\n" +
			"many were left out. The filters apply before that limit.\n\n" +
			"Example:\n  shunt watch --port web --verdict dropped",
		Flags: append(configFlags(), runDirFlag(),
			&cli.StringFlag{Name: "port", Usage: "only events of `PORT`: a name, an id, a prefix of one, an address or a device name"},
			&cli.StringFlag{Name: "address", Usage: "only packets from or to `ADDRESS`, which may be a prefix"},
			&cli.StringFlag{Name: "proto", Usage: "only packets of `PROTOCOL`, a name or a number; icmp includes ICMPv6"},
			&cli.StringFlag{Name: "verdict", Usage: "only those that are `allowed`, or dropped"},
			&cli.UintFlag{Name: "count", Usage: "stop after `N` verdicts", DefaultText: "no limit"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON, one object a line"},
		),
		Action: watch,
	}
}

func watch(c *cli.Context) error {
	filter, err := eventFilter(c)
	if err != nil {
		return err
	}
	conf, err := loadConfig(c)
	if err != nil {
		return err
	}
	runDir, err := conf.RunDir()
	if err != nil {
		return err
	}
	if c.IsSet("port") {
		status, err := admin.Query[admin.SwitchStatus](c.Context, runDir, admin.L2)
		if err != nil {
			return err
		}
		port, err := admin.FindPort(status.Ports, c.String("port"))
		if err != nil {
			return err
		}
		filter.Port = port.ID
	}
	if err = showEvents(c, runDir, filter); c.Err() != nil {
		return nil
	}
	return err
}

func eventFilter(c *cli.Context) (filter admin.EventFilter, err error) {
	if filter.Protocol, err = model.ProtocolNamed(c.String("proto")); err != nil {
		return filter, fmt.Errorf("--proto: %w", err)
	}
	if text := c.String("address"); c.IsSet("address") {
		if address, err := netip.ParseAddr(text); err == nil && address.Zone() == "" {
			filter.Prefix = netip.PrefixFrom(address, address.BitLen())
		} else if filter.Prefix, err = netip.ParsePrefix(text); err != nil {
			return filter, fmt.Errorf("--address: %.60q is neither an IP address nor a prefix", text)
		}
	}
	filter.Verdict = admin.Verdict(c.String("verdict"))
	return filter, filter.Check()
}

func showEvents(c *cli.Context, runDir string, filter admin.EventFilter) error {
	events, err := admin.Follow[admin.Event](c.Context, runDir, admin.L2, admin.TopicEvents, filter)
	if err != nil {
		return err
	}
	defer events.Close()
	fmt.Fprintln(c.App.ErrWriter, "Watching. Press Ctrl-C to stop.")
	for shown := uint(0); shown < c.Uint("count") || c.Uint("count") == 0; {
		event, err := events.Next()
		if err != nil {
			return err
		}
		if c.Bool("json") {
			err = json.NewEncoder(c.App.Writer).Encode(event)
		} else {
			_, err = fmt.Fprintln(c.App.Writer, describeEvent(event))
		}
		if err != nil {
			return err
		}
		if event.Verdict != "" {
			shown++
		}
	}
	return nil
}

var dropExplanations = map[model.DropReason]string{
	model.DropNoRule:    "no rule allows it",
	model.DropSpoofed:   "spoofed, or not for a guest to send",
	model.DropInvalid:   "invalid for the state of its connection",
	model.DropRateLimit: "over a rate limit",
	model.DropUnbound:   "the port is unbound or down",
}

func describeEvent(e admin.Event) string {
	start := fmt.Sprintf("%s  %-7s  %s  ", e.Time.Local().Format("15:04:05.000"), cmp.Or(e.Verdict, "skipped"), shortLabel(e.Port, e.PortName))
	why := cmp.Or(dropExplanations[e.Reason], string(e.Reason))
	firewallRule := fmt.Sprintf("rule %s of firewall group %s", e.FirewallRule, shortLabel(e.FirewallGroup, e.FirewallGroupName))
	switch {
	case e.LeftOut > 0:
		return fmt.Sprintf("%sevents left out: %d", start, e.LeftOut)
	case e.Packets > 0:
		return fmt.Sprintf("%spackets: %d  %s", start, e.Packets, why)
	case e.Verdict == admin.Dropped && e.FirewallRule != "":
		why = "denied by " + firewallRule
	case e.Verdict == admin.Dropped && e.FirewallGroup != "":
		why = fmt.Sprintf("no rule of firewall group %s allows it", shortLabel(e.FirewallGroup, e.FirewallGroupName))
	case e.Verdict == admin.Allowed && e.FirewallRule != "" && e.Rule == "":
		why = "by " + firewallRule
	case e.Verdict == admin.Allowed && e.FirewallRule != "":
		why = fmt.Sprintf("by %s and rule %s of group %s", firewallRule, e.Rule, shortLabel(e.Group, e.GroupName))
	case e.Verdict == admin.Allowed && e.Rule == "":
		why = "by a rule that has gone since"
	case e.Verdict == admin.Allowed:
		why = fmt.Sprintf("by rule %s of group %s", e.Rule, shortLabel(e.Group, e.GroupName))
	case e.Reason == model.DropSpoofed:
		why += ", from " + e.SourceMAC.String()
	}
	if e.Fast {
		why += ", in the fast path"
	}
	return fmt.Sprintf("%s%-7s  %s  %s", start, e.Direction, describePacket(e), why)
}

// shortLabel keeps enough of a UUID beside a name to find the object by it.
func shortLabel[ID ~string](id ID, name model.Name) string {
	if name == "" {
		return model.Name(id).String()
	}
	return fmt.Sprintf("%.8s (%s)", id, name.Short())
}

func describePacket(e admin.Event) string {
	end := func(mac model.MAC, address netip.Addr, port uint16) string {
		switch {
		case !address.IsValid():
			return mac.String()
		case e.SourcePort == 0 && e.DestinationPort == 0:
			return address.String()
		}
		return netip.AddrPortFrom(address, port).String()
	}
	words := []string{e.Protocol, end(e.SourceMAC, e.Source, e.SourcePort), "->", end(e.DestinationMAC, e.Destination, e.DestinationPort)}
	if e.ICMPType != nil && e.ICMPCode != nil {
		words = append(words, fmt.Sprintf("type %d code %d", *e.ICMPType, *e.ICMPCode))
	}
	return strings.Join(words, " ")
}
