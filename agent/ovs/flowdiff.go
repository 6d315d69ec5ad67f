package ovs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"

	"shunt/agent/linux/child"
	"shunt/agent/model"
	"shunt/flows"
)

// readProtocols lets a bridge be read before an agent has switched OpenFlow 1.4 on.
const readProtocols = "--protocols=OpenFlow13,OpenFlow14"

var dumpedFlow = regexp.MustCompile(`^ cookie=0x([0-9a-f]+), duration=[^,]*, (table=(\d+), .*)`)

// DumpFlows returns a bridge's flows with their counters, as ovs-ofctl prints them.
func (s *Switchd) DumpFlows(ctx context.Context, bridge string) (string, error) {
	dump, err := s.ofctl(ctx, nil, readProtocols, "dump-flows", s.socket(bridge))
	if err != nil {
		return "", fmt.Errorf("read the flows of %s: %w", bridge, err)
	}
	return dump, nil
}

// DiffFlows returns what turns the flows of a dump into want, cookies aside. A flow of a group that is kept stays
// unless want replaces it. Only OVS knows which spellings of a flow are equal, so ovs-ofctl does the comparing.
func DiffFlows(ctx context.Context, bridge, dump string, kept func(FlowGroup) bool, want []flows.Entry) ([]model.Change, error) {
	var before, after bytes.Buffer
	for line := range strings.Lines(dump) {
		if flow := dumpedFlow.FindStringSubmatch(line); flow != nil {
			// The pattern admits only digits, and OVS prints no number that is too large for its field.
			cookie, _ := strconv.ParseUint(flow[1], 16, 64)
			table, _ := strconv.ParseUint(flow[3], 10, 8)
			fmt.Fprintln(&before, flow[2])
			if kept(FlowGroup{flows.TableID(table), flows.Cookie(cookie)}) {
				fmt.Fprintln(&after, flow[2])
			}
		}
	}
	for _, entry := range want {
		fmt.Fprintln(&after, entry)
	}
	output, err := diffFlowFiles(ctx, before.Bytes(), after.Bytes())
	if err != nil {
		return nil, fmt.Errorf("compare the flows of %s: %w", bridge, err)
	}
	var changes []model.Change
	for line := range strings.Lines(output) {
		change := model.Change{Place: bridge, Action: model.Add, Kind: "flow", Text: strings.TrimSpace(line[1:])}
		if line[0] == '-' {
			change.Action = model.Remove
		}
		if !strings.HasPrefix(change.Text, "table=") {
			change.Text = "table=0 " + change.Text
		}
		changes = append(changes, change)
	}
	return changes, nil
}

func diffFlowFiles(ctx context.Context, before, after []byte) (string, error) {
	cmd := exec.CommandContext(ctx, "ovs-ofctl", "--protocols=OpenFlow14", "--no-names", "diff-flows", "/dev/fd/3", "/dev/fd/4")
	var files []*os.File
	for _, text := range [][]byte{before, after} {
		file, err := child.Input("dump", text)
		if err != nil {
			return "", err
		}
		defer file.Close()
		files = append(files, file)
	}
	var stderr bytes.Buffer
	cmd.ExtraFiles, cmd.Stderr = files, &stderr
	output, err := cmd.Output()
	const differs = 2
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != differs) {
		return "", fmt.Errorf("ovs-ofctl: %w: %.1000s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), nil
}
