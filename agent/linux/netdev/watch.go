package netdev

import (
	"fmt"

	"github.com/vishvananda/netlink"
)

// linkBacklog is how many changes may wait to be asked for.
const linkBacklog = 1024

// Watch follows the node's devices. The zero value starts to with the first call of Changed.
type Watch struct {
	updates chan netlink.LinkUpdate
	done    chan struct{}
}

// Changed returns the names of the devices that have come, gone or changed since the last call, and does not wait for
// more. Unless complete is set, any other device may have changed too.
func (w *Watch) Changed() (names map[string]bool, complete bool, err error) {
	names = map[string]bool{}
	for w.updates != nil {
		select {
		case update, open := <-w.updates:
			if open {
				names[update.Attrs().Name] = true
			} else {
				w.Close() // The kernel has dropped some.
			}
		default:
			return names, true, nil
		}
	}
	updates, done := make(chan netlink.LinkUpdate, linkBacklog), make(chan struct{})
	if err := netlink.LinkSubscribe(updates, done); err != nil {
		close(done)
		return nil, false, fmt.Errorf("watch the node's devices: %w", err)
	}
	w.updates, w.done = updates, done
	return nil, false, nil
}

// Close ends the watch until Changed is called again.
func (w *Watch) Close() {
	if w.updates == nil {
		return
	}
	close(w.done)
	for range w.updates {
		// The subscription ends only when it can send.
	}
	*w = Watch{}
}
