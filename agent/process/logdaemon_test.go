package process

import (
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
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

// inEmptyFolders reports whether the test has /dev and /run to itself. If not, it runs it again in a process that has.
func inEmptyFolders(t *testing.T) bool {
	t.Helper()
	if os.Getenv("EMPTY_FOLDERS") == t.Name() {
		return true
	}
	again := exec.CommandContext(t.Context(), "unshare", "--mount", "sh", "-ec",
		`mount -n -t tmpfs none /dev; mount -n -t tmpfs none /run; mkdir -p /run/systemd/journal; EMPTY_FOLDERS=$1 exec "$0" -test.v -test.run "^$1\$"`,
		os.Args[0], t.Name())
	if output, err := again.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS") {
		t.Errorf("%v\n%s", err, output)
	}
	return false
}

const syslogSocket, journalSocket = "/dev/log", "/run/systemd/journal/socket"

func TestLogDaemonsGetEachRecordWithItsPriority(t *testing.T) {
	if !inEmptyFolders(t) {
		return
	}
	syslog, journal := listenForRecords(t, syslogSocket), listenForRecords(t, journalSocket)
	log, err := NewLogger(config.Logging{Syslog: true, Journal: true, Facility: 16}, "agent")
	if err != nil {
		t.Fatal(err)
	}
	log.Debug("unheard")
	log.With("port", "a").Warn("two\nPRIORITY=0")
	expectRecord(t, syslog, `^<132>\w+ +\d+ [\d:]+ agent\[\d+\]: time=\S+ level=WARN msg="two\\nPRIORITY=0" port=a\n$`)
	expectRecord(t, journal, `^PRIORITY=4\nMESSAGE=.*port=a\n(SYSLOG_FACILITY=16\n|SYSLOG_IDENTIFIER=agent\n){2}$`)

	syslog.Close()
	if err := os.Remove(syslogSocket); err != nil {
		t.Fatal(err)
	}
	log.Info("while syslog is down")
	expectRecord(t, journal, `(?s)^PRIORITY=6\n.*while syslog is down`)
	syslog = listenForRecords(t, syslogSocket)
	log.Error("after its restart")
	expectRecord(t, syslog, `^<131>.*after its restart`)
}

func TestAJournalThatDoesNotReadBlocksNobody(t *testing.T) {
	if !inEmptyFolders(t) {
		return
	}
	journal := listenForRecords(t, journalSocket)
	log, err := NewLogger(config.Logging{Journal: true}, "agent")
	if err != nil {
		t.Fatal(err)
	}
	// A few of these fill the socket's buffer.
	for range 8 {
		log.Info(strings.Repeat("x", 100<<10))
	}
	expectRecord(t, journal, "^PRIORITY=6")
}
