package lab

import (
	"cmp"
	"context"
	"errors"
	"strings"
)

// Watch starts "shunt watch" with more arguments on a node, and returns when it sees all that follows.
func (h *Host) Watch(ctx context.Context, binary string, args ...string) (*Process, error) {
	process, err := h.Start("shunt watch", append([]string{binary, "watch"}, args...)...)
	if err != nil {
		return nil, err
	}
	err = Await(ctx, func() error {
		if strings.HasPrefix(process.Log(), "Watching") {
			return nil
		}
		return cmp.Or(process.Exited(), errors.New("shunt watch has not begun"))
	})
	return process, err
}

// Watched returns the whole lines that a process of Watch has printed.
func Watched(watch *Process) []string {
	lines := strings.Split(watch.Log(), "\n")
	return lines[1:max(1, len(lines)-1)]
}
