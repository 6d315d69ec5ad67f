//go:build e2e

package check

import (
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"shunt/lab/labtest"
)

// numbered writes count items, each from its number and an address of its own.
func numbered(count int, format string) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i, fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255))
	}
	return text.String()
}

// These are the dearest shapes known. All but the first two stay just within the limits on a file's size.
func TestPathologicalFilesAreRefusedInLittleMemory(t *testing.T) {
	long := strings.Repeat("n", 120)
	for name, c := range map[string]struct{ flag, text string }{
		"keys":        {"--topology", "{" + strings.Repeat("a,", 4<<20-1) + "}"},
		"tags":        {"--topology", "%TAG ! " + strings.Repeat("t", 1<<16) + "\n---\n[" + strings.Repeat("!a b,", 1<<13) + "]"},
		"long values": {"--topology", "ports:\n- security_groups:\n" + strings.Repeat("  - 0123456789a\n", 520_000)},
		"routers":     {"--topology", "routers:\n- &r {}\n" + strings.Repeat("- *r\n", 199_000)},
		"aliases": {"--topology", "nodes: [{name: n}]\nnetworks:\n" + numbered(390, "- {name: "+long+"%d, type: local} # %s\n") +
			"ports:\n- &p {node: n, addresses: [" + numbered(1000, "%[2]s,") + "]}\n" + numbered(390, "- {<<: *p, network: "+long+"%d} # %s\n")},
		"options": {"--config-file", "[DEFAULT]\ndebug = perhaps\n" + numbered(130_000, "%[1]d=\n")},
	} {
		shunt := exec.CommandContext(t.Context(), labtest.Binary(t), "config", c.flag, "/dev/stdin")
		shunt.Stdin = strings.NewReader(c.text)
		output, err := shunt.CombinedOutput()
		if err == nil || !strings.HasPrefix(string(output), "shunt: /dev/stdin:") {
			t.Fatalf("%s: %v: %.500s", name, err, output)
		}
		used := shunt.ProcessState.SysUsage().(*syscall.Rusage).Maxrss >> 10
		if used >= 256 {
			t.Errorf("%s: refused in %d MiB", name, used)
		}
	}
}
