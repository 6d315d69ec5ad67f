package main

import (
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
)

func TestWatchNamesAMistake(t *testing.T) {
	for args, want := range map[string]string{
		"--verdict denied":      `"denied" is not a verdict; choose allowed or dropped`,
		"--address 10.0.0":      `--address: "10.0.0" is neither an IP address nor a prefix`,
		"--address fe80::1%tap": "--address",
		"--proto 256":           "--proto",
		"--count 1":             "l2-agent is not running",
	} {
		err := newApp().RunContext(t.Context(), append([]string{"shunt", "watch", "--run-dir", t.TempDir()}, strings.Fields(args)...))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", args, err, want)
		}
	}
}

func TestEventsInWords(t *testing.T) {
	from, to := netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2")
	for want, event := range map[string]admin.Event{
		`allowed  0123abcd ("a\x1b[2J")  egress   tcp [fd00::1]:1 -> [fd00::2]:80  by rule r of group g ("b\n"), in the fast path`: {
			Port: "0123abcd-1", PortName: "a\x1b[2J", Verdict: admin.Allowed, Direction: model.Egress, Protocol: "tcp",
			Source: from, Destination: to, SourcePort: 1, DestinationPort: 80, Rule: "r", Group: "g", GroupName: "b\n", Fast: true,
		},
		"dropped  web  ingress  icmpv6 fd00::1 -> fd00::2 type 128 code 0  no rule allows it": {
			Port: "web", Verdict: admin.Dropped, Reason: model.DropNoRule, Direction: model.Ingress, Protocol: "icmpv6",
			Source: from, Destination: to, ICMPType: new(uint8(128)), ICMPCode: new(uint8),
		},
		"dropped  web  packets: 7  over a rate limit": {Port: "web", Verdict: admin.Dropped, Reason: model.DropRateLimit, Packets: 7},
		"skipped  web  events left out: 9":            {Port: "web", LeftOut: 9},
	} {
		if _, got, _ := strings.Cut(describeEvent(event), "  "); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
