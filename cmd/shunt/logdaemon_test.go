package main

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"shunt/agent/config"
)

func listenForRecords(t *testing.T, path string) *net.UnixConn {
	t.Helper()
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func expectRecord(t *testing.T, conn *net.UnixConn, pattern string) {
	t.Helper()
	if err := conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	record := make([]byte, 4096)
	n, err := conn.Read(record)
	if err != nil || !regexp.MustCompile(pattern).Match(record[:n]) {
		t.Errorf("got %q (%v), want %s", record[:n], err, pattern)
	}
}

func TestLogDaemonsGetEachRecordWithItsPriority(t *testing.T) {
	dir := t.TempDir()
	sockets := logSockets{filepath.Join(dir, "syslog"), filepath.Join(dir, "journal")}
	syslog, journal := listenForRecords(t, sockets.syslog), listenForRecords(t, sockets.journal)
	log, err := newLogger(config.Logging{Syslog: true, Journal: true, Facility: 16}, "agent", sockets)
	if err != nil {
		t.Fatal(err)
	}
	log.Debug("unheard")
	log.With("port", "a").Warn("two\nPRIORITY=0")
	expectRecord(t, syslog, `^<132>\w+ +\d+ [\d:]+ agent\[\d+\]: time=\S+ level=WARN msg="two\\nPRIORITY=0" port=a\n$`)
	expectRecord(t, journal, `^PRIORITY=4\nSYSLOG_FACILITY=16\nSYSLOG_IDENTIFIER=agent\nMESSAGE=.*port=a\n$`)

	syslog.Close()
	if err := os.Remove(sockets.syslog); err != nil {
		t.Fatal(err)
	}
	log.Info("while syslog is down")
	expectRecord(t, journal, `(?s)^PRIORITY=6\n.*while syslog is down`)
	syslog = listenForRecords(t, sockets.syslog)
	log.Error("after its restart")
	expectRecord(t, syslog, `^<131>.*after its restart`)
}
