package main

import (
	"strings"
	"testing"
)

func TestTraceNamesBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"--to 10.0.0.1":                                 "give --from and --to",
		"--from a --to web --port 1":                    `--to: "web" is not an IP address`,
		"--from a --to fe80::1%eth0 --port 1":           "not an IP address",
		"--from a --to 10.0.0.1 --port 65536":           `--port: "65536"`,
		"--from a --to 10.0.0.1":                        "tcp needs --port",
		"--from a --to 10.0.0.1 --proto icmp --port 8":  "icmp has no ports",
		"--from a --to 10.0.0.1 --proto sctp --port 80": `not "sctp"`,
		"--from a --to 224.0.0.1 --port 1":              "not the address of one host",
		"--from a --to 10.0.0.1 --port 1":               "l2-agent is not running",
	} {
		_, err := runShunt(t, append([]string{"trace", "--run-dir", t.TempDir()}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
