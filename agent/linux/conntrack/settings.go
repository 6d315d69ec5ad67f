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

// SetLossTimeouts sets Timeouts.Unacknowledged and Timeouts.Retransmitting.
func SetLossTimeouts(timeout time.Duration) error {
	seconds := strconv.Itoa(int(timeout / time.Second))
	return errors.Join(setTCP("timeout_unacknowledged", seconds), setTCP("timeout_max_retrans", seconds))
}

// BeLiberal has conntrack accept segments outside the window that it has seen.
func BeLiberal() error { return setTCP("be_liberal", "1") }

// AcceptsOldResets reports whether conntrack accepts an RST whose sequence number has been acknowledged already.
func AcceptsOldResets() bool { return isSet(tcpSetting + "ignore_invalid_rst") }

// RefuseOldResets has conntrack take such an RST for invalid, as it does by default.
func RefuseOldResets() error { return setTCP("ignore_invalid_rst", "0") }

// AssignsHelpers reports whether conntrack gives connections a helper without being asked. Linux 6.0 dropped that.
func AssignsHelpers() bool { return isSet("net/netfilter/nf_conntrack_helper") }

func isSet(path string) bool {
	value, err := sysctl.Get(path)
	return err == nil && value != "0"
}

func setTCP(name, value string) error {
	_, err := sysctl.Set(tcpSetting+name, value)
	return err
}

// TolerateBypass lets TCP connections of the current namespace live although conntrack sees only a few of their
// segments. For iptables it must not check windows; OVS turns that off for its own connections.
func TolerateBypass(iptables bool) error {
	timeouts, err := ReadTimeouts()
	if err != nil {
		return err
	}
	err = errors.Join(setTCP("ignore_invalid_rst", "1"), SetLossTimeouts(timeouts.Established))
	if err == nil && iptables {
		return BeLiberal()
	}
	return err
}
