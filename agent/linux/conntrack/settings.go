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

// Timeouts says how long a TCP entry outlasts its last packet.
type Timeouts struct {
	Established time.Duration
	// Unacknowledged is for data that waits for its ACK, and for a connection with no reply.
	Unacknowledged time.Duration
	// Retransmitting is for repeated segments, and for a closed window.
	Retransmitting time.Duration
	Closed         time.Duration
}

// ReadTimeouts fails with fs.ErrNotExist while conntrack is not loaded.
func ReadTimeouts() (Timeouts, error) {
	var errs []error
	read := func(name string) time.Duration {
		text, err := sysctl.Get(tcpSetting + "timeout_" + name)
		if err != nil {
			errs = append(errs, err)
			return 0
		}
		seconds, err := strconv.Atoi(text)
		if err != nil {
			errs = append(errs, fmt.Errorf("read the TCP timeout %s: %w", name, err))
		}
		return time.Duration(seconds) * time.Second
	}
	timeouts := Timeouts{
		Established: read("established"), Unacknowledged: read("unacknowledged"), Retransmitting: read("max_retrans"), Closed: read("close"),
	}
	return timeouts, errors.Join(errs...)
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
