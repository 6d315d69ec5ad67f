package diagnose

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l2/ext/hybridfw/applier"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/ovs"
	"shunt/agent/source/topology"
	"shunt/loader"
)

func (b *bundle) collectSetup() {
	kernel, err := os.ReadFile("/proc/version")
	b.add("versions.txt", fmt.Appendf(nil, "shunt %s\n%s", b.Version, kernel), err)
	b.add("configuration.txt", []byte(b.Configuration), b.ConfigurationErr)
	if b.Topology == "" {
		return
	}
	// Written anew, the file has no comments, and is known to be a topology and nothing else.
	var text []byte
	file, err := topology.Load(b.Topology)
	if err == nil {
		file.RedactKeys()
		text, err = file.Marshal()
	} else {
		err = fmt.Errorf("%s is not a valid topology; shunt check says why", b.Topology)
	}
	b.add("topology.yaml", text, err)
}

func (b *bundle) collectAgents(ctx context.Context) {
	for _, agent := range admin.Agents {
		folder := string(agent) + "/"
		status, err := admin.Query[json.RawMessage](ctx, b.RunDir, agent)
		running := !errors.Is(err, admin.ErrNotRunning)
		// Most nodes have no other agent, so their absence is no gap.
		if running || agent == admin.L2 || agent == admin.L3 {
			b.addJSON(folder+"status.json", status, err)
		}
		if !running {
			continue
		}
		profiles, err := admin.Ask[admin.Profiles](ctx, b.RunDir, agent, admin.TopicProfiles)
		b.add(folder+"cpu.pprof", profiles.CPU, err)
		b.add(folder+"heap.pprof", profiles.Heap, err)
		b.add(folder+"goroutine.pprof", profiles.Goroutine, err)
	}
}

// secretKey matches an entry of one of OVSDB's maps that may hold a secret, such as an IPsec tunnel's options:psk.
var secretKey = regexp.MustCompile(`(?i)([{ ]"?[\w.:-]*(?:psk|passw|secret|token)[\w.:-]*"?=)(?:"(?:\\.|[^"\\])*"|[^,}\n]*)`)

func (b *bundle) collectOVS(ctx context.Context) {
	b.collect(ctx, "ovs/database.txt", func(ctx context.Context) (string, error) {
		dump, err := programOutput(ctx, "ovsdb-client", "--format=list", "dump", b.OVS.Connection)
		if err != nil {
			dump, err = programOutput(ctx, "ovsdb-client", "--format=list", "dump", "unix:"+filepath.Join(b.OVS.RunDir, "db.sock"))
		}
		return secretKey.ReplaceAllString(dump, "${1}(hidden)"), err
	})
	switchd := ovs.NewSwitchd(b.OVS)
	// dpif/show is left out, because it prints the options of tunnels.
	for _, command := range []string{"version", "upcall/show", "coverage/show"} {
		b.collect(ctx, "ovs/"+strings.TrimSuffix(command, "/show")+".txt", func(ctx context.Context) (string, error) {
			return switchd.Call(ctx, command)
		})
	}
	bridges, err := switchd.Call(ctx, "ofproto/list")
	if err != nil {
		b.add("ovs/flows/", nil, err)
	}
	for bridge := range strings.FieldsSeq(bridges) {
		b.collect(ctx, "ovs/flows/"+bridge+".txt", func(ctx context.Context) (string, error) { return switchd.DumpFlows(ctx, bridge) })
	}
}

func (b *bundle) collectMaps(ctx context.Context) {
	inspector, err := loader.Inspect(b.PinPath)
	if err != nil {
		b.add("maps/", nil, err)
		return
	}
	defer inspector.Close()
	flows, err := inspector.Flows()
	b.addJSON("maps/flows.json", flows, err)
	fills, err := inspector.Fill()
	b.addJSON("maps/fill.json", fills, err)
	for _, fill := range fills {
		// Most slots of these two are empty or stale.
		if fill.Map != "flows" && fill.Map != "connections" && fill.Entries > 0 {
			b.collect(ctx, "maps/"+fill.Map+".json", func(ctx context.Context) (string, error) {
				return programOutput(ctx, "bpftool", "map", "dump", "pinned", filepath.Join(b.PinPath, fill.Map))
			})
		}
	}
}

func (b *bundle) collectNamespaces(ctx context.Context) {
	text, err := netdev.Describe(netns.Current.Handle)
	b.add("network.txt", []byte(text), err)
	// Elsewhere the node's own rules are none of Neutron's business, and iptables need not be installed.
	if strings.Contains(text, " qbr") {
		b.collect(ctx, "firewall.txt", applier.Describe)
	}
	names, err := netns.List()
	if err != nil {
		b.add("namespaces/", nil, err)
	}
	for _, name := range names {
		b.collect(ctx, "namespaces/"+name+".txt", func(ctx context.Context) (string, error) { return describeNamespace(ctx, name) })
	}
}

func programOutput(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w %.500s", program, err, &stderr)
	}
	return string(output), err
}
