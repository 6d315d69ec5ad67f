package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// clockTick is the unit of the times in /proc.
const clockTick = 10 * time.Millisecond

// Usage is what processes have taken of the machine.
type Usage struct {
	// CPU includes the children that they have waited for.
	CPU time.Duration
	// MiB is their proportional set size.
	MiB float64
}

// Usage returns what the process has used. It is zero once the process has ended.
func (p *Process) Usage() (Usage, error) { return usageOf(p.cmd.Process.Pid) }

// Usage adds up all processes on the host but the given ones. Unlike a walk down from an agent, this finds the helpers
// that have detached themselves from it.
func (h *Host) Usage(except ...*Process) (Usage, error) { return h.UsageWithout(nil, except...) }

// UsageWithout is Usage that also leaves out the processes of the named programs.
func (h *Host) UsageWithout(programs []string, except ...*Process) (total Usage, err error) {
	pidNamespace := func(pid int) (string, error) { return os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid)) }
	own, err := pidNamespace(h.init.Process.Pid)
	if err != nil {
		return Usage{}, err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return Usage{}, err
	}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == h.init.Process.Pid ||
			slices.ContainsFunc(except, func(p *Process) bool { return p.cmd.Process.Pid == pid }) {
			continue
		}
		if namespace, _ := pidNamespace(pid); namespace != own {
			continue
		}
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); slices.Contains(programs, strings.TrimSpace(string(name))) {
			continue
		}
		usage, err := usageOf(pid)
		if err != nil {
			return Usage{}, err
		}
		total.CPU += usage.CPU
		total.MiB += usage.MiB
	}
	return total, nil
}

func usageOf(pid int) (Usage, error) {
	stat, statErr := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	memory, memoryErr := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	if err := errors.Join(statErr, memoryErr); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
		return Usage{}, nil
	} else if err != nil {
		return Usage{}, err
	}
	// The program's name, in parentheses, may hold anything. The four times are the 12th to 15th fields after it.
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	_, pss, _ := strings.Cut(string(memory), "\nPss:")
	var user, system, childUser, childSystem, kib int64
	if _, err := fmt.Sscan(strings.Join(fields[11:15], " ")+pss, &user, &system, &childUser, &childSystem, &kib); err != nil {
		return Usage{}, fmt.Errorf("read the usage of process %d: %w", pid, err)
	}
	return Usage{time.Duration(user+system+childUser+childSystem) * clockTick, float64(kib) / 1024}, nil
}
