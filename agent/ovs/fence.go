package ovs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// bundleFile names the file in memory from which ovs-ofctl reads a bundle. Every release must use the same name, since
// it is how an agent recognises the orphans of the one before.
const bundleFile = "flows"

// Fence makes sure that no bundle which was begun for a bridge before the call commits after it: neither one of an
// earlier agent, nor one that WriteFlows gave up on. It does nothing if there can be no such bundle.
func (s *Switchd) Fence(ctx context.Context, bridge string) error {
	if _, fenced := s.fenced.Load(bridge); fenced {
		return nil
	}
	if err := killWriters(filepath.Join(s.runDir, bridge+".mgmt")); err != nil {
		return fmt.Errorf("end an earlier agent's ovs-ofctl on %s: %w", bridge, err)
	}
	// A dead writer's commit may still be in its socket. The daemon drops it unread along with the connection.
	if _, err := s.Call(ctx, "bridge/reconnect", bridge); err != nil {
		return fmt.Errorf("discard the unfinished bundles of %s: %w", bridge, err)
	}
	s.fenced.Store(bridge, true)
	return nil
}

// killWriters kills each ovs-ofctl that an agent has started to write a bundle to the socket.
func killWriters(socket string) error {
	entries, _ := os.ReadDir("/proc") // What cannot be seen cannot be killed either.
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !writesBundle(pid, socket) {
			continue
		}
		// The handle stays with its process, so asking again rules out that the number has passed to another.
		process, err := os.FindProcess(pid)
		if err != nil {
			return err
		}
		if writesBundle(pid, socket) {
			err = process.Kill()
		}
		_ = process.Release()
		if err != nil && !errors.Is(err, os.ErrProcessDone) {
			return fmt.Errorf("kill process %d: %w", pid, err)
		}
	}
	return nil
}

func writesBundle(pid int, socket string) bool {
	folder := fmt.Sprintf("/proc/%d/", pid)
	if input, _ := os.Readlink(folder + "fd/0"); input != "/memfd:"+bundleFile+" (deleted)" {
		return false
	}
	arguments, _ := os.ReadFile(folder + "cmdline")
	_, target, writes := strings.Cut(string(arguments), "\x00--bundle\x00add-flows\x00unix:")
	target, _, _ = strings.Cut(target, "\x00")
	// In another mount namespace, the same path leads to another switch.
	theirs, theirErr := os.Stat(folder + "root/" + target)
	ours, ourErr := os.Stat(socket)
	return writes && theirErr == nil && ourErr == nil && os.SameFile(theirs, ours)
}
