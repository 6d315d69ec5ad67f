package topology

import (
	"fmt"
	"strings"
	"testing"
)

func TestTopologyBeyondTheLimitsIsRefused(t *testing.T) {
	if _, err := Load("/dev/zero"); err == nil || !strings.Contains(err.Error(), "over 8 MiB") {
		t.Errorf("an endless file: got %v", err)
	}
	merges := func(n int) string {
		return "nodes: [" + strings.Repeat("{<<: ", n) + "{name: n}" + strings.Repeat("}", n) + "]"
	}
	subnets := func(n int) string {
		text := "nodes: [{name: n}]\nnetworks:\n- name: a\n  type: local\n  subnets:\n"
		for i := range n {
			text += fmt.Sprintf("  - 10.%d.%d.0/24\n", i/256, i%256)
		}
		return text
	}
	mustParse(t, merges(maxMergeDepth))
	mustParse(t, subnets(maxSubnets))
	for want, text := range map[string]string{
		"has merges more than 32 deep": merges(maxMergeDepth + 1),
		"has more than 256 entries":    subnets(maxSubnets + 1),
		"is over 256 bytes long":       "nodes: [{name: " + strings.Repeat("n", maxScalarSize+1) + "}]",
		"exceeded max depth of 10000":  "nodes: " + strings.Repeat("[", 10_001),
		"and at least 990 more":        "nodes: [" + strings.Repeat("7,", 2*maxProblems) + "]",
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.200v, want %s", err, want)
		}
	}
}
