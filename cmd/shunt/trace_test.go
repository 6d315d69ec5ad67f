package main

import (
	"strings"
	"testing"
)

func TestTraceNamesBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"--to 10.0.0.1":                                  "give --from and --to",
		"--from a --to web --port 1":                     `--to: "web" is not an IP address`,
		"--from a --to fe80::1%eth0 --port 1":            "not an IP address",
		"--from a --to 10.0.0.1 --port 65536":            `--port: "65536"`,
		"--from a --to 10.0.0.1":                         "tcp needs --port",
		"--from a --to 10.0.0.1 --proto icmp --port 8":   "icmp has no ports",
		"--from a --to 10.0.0.1 --proto 256":             `unknown protocol "256"`,
		"--from a --to 10.0.0.1 --proto any":             "one protocol",
		"--from a --to 10.0.0.1 --proto sctp":            "sctp needs --port",
		"--from a --to 10.0.0.1 --proto 112 --port 1":    "vrrp has no ports",
		"--from a --to fd00::1 --proto ah":               "extension header",
		"--from a --to 10.0.0.1 --port 1 --arriving":     "must be an address",
		"--from a --to 10.0.0.1 --port 1 --source-mac x": `--source-mac: "x"`,
		"--from a --to 127.0.0.1 --port 1":               "never leaves its sender",
		"--from a --to 10.0.0.1 --port 1":                "l2-agent is not running",
	} {
		_, err := runShunt(t, append([]string{"trace", "--run-dir", t.TempDir()}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
