package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"shunt/agent/diagnose/top"
)

func TestTopFitsTheTerminal(t *testing.T) {
	web, peer := netip.MustParseAddr("10.1.0.11"), netip.MustParseAddr("10.1.0.12")
	load := top.Load{Rate: top.Rate{Bytes: 2e6, Packets: 2000}, NewConnections: 5, Connections: []top.Connection{
		{Protocol: "icmp", Source: web, Destination: peer, Rate: top.Rate{Bytes: 1.9e6, Packets: 1900}, Accelerated: true},
		{Protocol: "tcp", Source: peer, SourcePort: 40000, Destination: web, DestinationPort: 443, Rate: top.Rate{Bytes: 1e5, Packets: 100}},
	}}
	report := &top.Report{
		Ports: []top.Port{
			{ID: "3f2a81c0-5e0b-4c1d", Name: "a\x1b[2Jb", Addresses: []netip.Addr{web}, Load: load, Sent: top.Rate{Bytes: 1e6}},
			{ID: "db", Name: "db"}, {ID: "unseen"},
		},
		Routers: []top.Router{{ID: "edge", Load: top.Load{Drops: 7}}},
	}
	got := topScreen("title", report, &unix.Winsize{Row: 10, Col: 78})
	want := "\x1b[H" + strings.ReplaceAll(`title
BYTES/S   PACKETS/S  NEW/S  DROPS/S  SENT  PORT
2.0M      2.0k       5      0        50%   3f2a81c0 ("a\x1b[2Jb") 10.1.0.11
  1.9M      1.9k                             icmp 10.1.0.11 > 10.1.0.12, fast
  100.0k    100                              tcp 10.1.0.12:40000 > 10.1.0.11:
0         0          0      0        -     db

BYTES/S  PACKETS/S  NEW/S  DROPS/S  ROUTER
0        0          0      7        edge
`, "\n", "\x1b[K\n") + "\x1b[J"
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff, "\n", strings.ReplaceAll(got, "\x1b[K", ""))
	}
}

func TestTopNamesBadInput(t *testing.T) {
	for args, want := range map[string]string{"--sort size": `--sort: "size"`, "--once": "l2-agent is not running"} {
		_, err := runShunt(t, append([]string{"top", "--run-dir", t.TempDir()}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
