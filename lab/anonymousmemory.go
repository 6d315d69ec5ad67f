package lab

import (
	"fmt"
	"os"
	"strings"
)

// AnonymousMemory returns the resident bytes of the process that no file backs: its heap and its stacks.
func (p *Process) AnonymousMemory() (uint64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	var kibibytes uint64
	if _, err := fmt.Sscan(rest, &kibibytes); err != nil {
		return 0, fmt.Errorf("read the memory of %s: %w", p, err)
	}
	return kibibytes << 10, nil
}
