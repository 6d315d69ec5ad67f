package ovs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"shunt/agent/linux/child"
	"shunt/agent/model"
	"shunt/flows"
)

// openFlowTimeout is the default of the stock agent's of_request_timeout. A node's first bundle can be large.
const openFlowTimeout = 5 * time.Minute

// Bundle is a change to one bridge's flows, which packets see whole or not at all.
type Bundle struct {
	// Purge deletes every flow that is at least as specific as one of the selectors, before Diff is applied.
	Purge []flows.Selector
	flows.Diff
	// Cookie marks the added flows.
	Cookie flows.Cookie
}

// WriteFlows applies a bundle. One that fails may have been committed, or may yet be until Fence is called.
func (s *Switchd) WriteFlows(ctx context.Context, bridge string, bundle Bundle) error {
	var text bytes.Buffer
	for _, selector := range bundle.Purge {
		fmt.Fprintf(&text, "delete %s\n", selector)
	}
	for _, selector := range bundle.Delete {
		fmt.Fprintf(&text, "delete_strict %s\n", selector)
	}
	for _, entry := range bundle.Add {
		fmt.Fprintf(&text, "add cookie=%#x,%s\n", bundle.Cookie, entry)
	}
	if text.Len() == 0 {
		return nil
	}
	input, err := child.Input(bundleFile, text.Bytes())
	if err != nil {
		return fmt.Errorf("write the flows of %s: %w", bridge, err)
	}
	defer input.Close()
	size := int64(len(bundle.Purge) + len(bundle.Delete) + len(bundle.Add))
	s.liveness.bundled.Add(size)
	defer s.liveness.bundled.Add(-size)
	if _, err := s.ofctl(ctx, input, "--bundle", "add-flows", s.socket(bridge), "-"); err != nil {
		s.fenced.Delete(bridge)
		return fmt.Errorf("write the flows of %s: %w", bridge, err)
	}
	return nil
}

// FlowGroup is the flows of one table that share a cookie.
type FlowGroup struct {
	Table  flows.TableID
	Cookie flows.Cookie
}

// Selector selects the group's flows.
func (g FlowGroup) Selector() flows.Selector {
	return flows.Selector(fmt.Sprintf("table=%d,cookie=%#x/-1", g.Table, g.Cookie))
}

// FlowSummary says what flows a bridge has, whoever wrote them.
type FlowSummary struct {
	Groups map[FlowGroup]struct{}
	// VLANs are the tags that they match or set.
	VLANs map[model.LocalVLAN]struct{}
}

var (
	groupPattern = regexp.MustCompile(`^ cookie=0x([0-9a-f]+), duration=[^,]*, table=(\d+),`)
	vlanPattern  = regexp.MustCompile(`dl_vlan=(\d+)|set_field:(\d+)->vlan_vid`)
)

// SummarizeFlows reads a bridge's flows.
func (s *Switchd) SummarizeFlows(ctx context.Context, bridge string) (FlowSummary, error) {
	dump, err := s.ofctl(ctx, nil, readProtocols, "dump-flows", s.socket(bridge))
	if err != nil {
		return FlowSummary{}, fmt.Errorf("read the flows of %s: %w", bridge, err)
	}
	summary := FlowSummary{Groups: map[FlowGroup]struct{}{}, VLANs: map[model.LocalVLAN]struct{}{}}
	for line := range strings.Lines(dump) {
		group := groupPattern.FindStringSubmatch(line)
		if group == nil {
			continue
		}
		// The patterns admit only digits, and OVS prints no number that is too large for its field.
		cookie, _ := strconv.ParseUint(group[1], 16, 64)
		table, _ := strconv.ParseUint(group[2], 10, 8)
		summary.Groups[FlowGroup{flows.TableID(table), flows.Cookie(cookie)}] = struct{}{}
		if !strings.Contains(line, "vlan") {
			continue
		}
		for _, tag := range vlanPattern.FindAllStringSubmatch(line, -1) {
			id, _ := strconv.ParseUint(tag[1]+tag[2], 10, 16)
			summary.VLANs[model.LocalVLAN(id&0xfff)] = struct{}{}
		}
	}
	return summary, nil
}

func (s *Switchd) socket(bridge string) string { return "unix:" + s.socketPath(bridge) }

func (s *Switchd) socketPath(bridge string) string { return filepath.Join(s.runDir, bridge+".mgmt") }

// patient returns a context for one OpenFlow request. It also ends when ovs-vswitchd is found to hang.
func (s *Switchd) patient(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithTimeout(ctx, openFlowTimeout)
	ctx, release := s.liveness.bound(ctx)
	return ctx, func() {
		release()
		cancel()
	}
}

func (s *Switchd) ofctl(ctx context.Context, input io.Reader, args ...string) (string, error) {
	ctx, done := s.patient(ctx)
	defer done()
	cmd := exec.CommandContext(ctx, "ovs-ofctl", append([]string{"--protocols=OpenFlow14", "--no-names"}, args...)...)
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = input, &stdout, &stderr
	switch err := child.Run(cmd); {
	case err == nil:
		return stdout.String(), nil
	case ctx.Err() != nil:
		return "", context.Cause(ctx)
	default:
		return "", fmt.Errorf("ovs-ofctl: %w: %.1000s", err, strings.TrimSpace(stderr.String()))
	}
}
