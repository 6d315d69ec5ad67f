package conntrack

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"shunt/agent/linux/sysctl"
)

// The settings belong to the calling thread's namespace.
const tcpSetting = "net/netfilter/nf_conntrack_tcp_"

// Timeouts says how long an entry outlasts its last packet.
type Timeouts struct {
	Established time.Duration
	// Unacknowledged is for data that waits for its ACK, and for a connection with no reply.
	Unacknowledged time.Duration
	// Retransmitting is for repeated segments, and for a closed window.
	Retransmitting time.Duration
	Closed         time.Duration

	SynSent, SynReceived, CloseWait, TimeWait time.Duration
	// UDPStream is for a connection that has been answered and has gone on, and UDP for any other.
	UDP, UDPStream time.Duration
}

// ReadTimeouts fails with fs.ErrNotExist while conntrack is not loaded.
func ReadTimeouts() (Timeouts, error) {
	var errs []error
	read := func(name string) time.Duration {
		seconds, err := readNumber(name)
		errs = append(errs, err)
		return time.Duration(seconds) * time.Second
	}
	tcp := func(name string) time.Duration { return read("tcp_timeout_" + name) }
	timeouts := Timeouts{
		Established: tcp("established"), Unacknowledged: tcp("unacknowledged"), Retransmitting: tcp("max_retrans"), Closed: tcp("close"),
		SynSent: tcp("syn_sent"), SynReceived: tcp("syn_recv"), CloseWait: tcp("close_wait"), TimeWait: tcp("time_wait"),
		UDP: read("udp_timeout"), UDPStream: read("udp_timeout_stream"),
	}
	return timeouts, errors.Join(errs...)
}

// Capacity returns how many entries the table may have.
func Capacity() (int, error) { return readNumber("max") }

// Count returns how many entries the table has.
func Count() (int, error) { return readNumber("count") }

func readNumber(name string) (int, error) {
	text, err := sysctl.Get("net/netfilter/nf_conntrack_" + name)
	if err != nil {
		return 0, err
	}
	number, err := strconv.Atoi(text)
	if err != nil {
		return 0, fmt.Errorf("read nf_conntrack_%s: %w", name, err)
	}
	return number, nil
}

// BeLiberal has conntrack accept segments outside the window that it has seen.
func BeLiberal() error { return setTCP("be_liberal", "1") }

// AssignsHelpers reports whether conntrack gives connections a helper without being asked. Linux 6.0 dropped that.
func AssignsHelpers() bool {
	value, err := sysctl.Get("net/netfilter/nf_conntrack_helper")
	return err == nil && value != "0"
}

func setTCP(name, value string) error {
	_, err := sysctl.Set(tcpSetting+name, value)
	return err
}
