package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// nodeStatus is the output of "shunt status --json". An agent that is not running is left out.
type nodeStatus struct {
	*admin.SwitchStatus
	L3       *admin.RoutingStatus  `json:"l3,omitempty"`
	DHCP     *admin.DHCPStatus     `json:"dhcp,omitempty"`
	Metadata *admin.MetadataStatus `json:"metadata,omitempty"`
	Metering *admin.MeteringStatus `json:"metering,omitempty"`
	// Problems are what makes the command fail.
	Problems []string `json:"problems"`
}

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "show what the agents on this node are doing",
		Description: "Exits non-zero if an agent has lost its source, has refused an update or cannot apply one,\n" +
			"or if a port, a router or a network has failed.\n\n" +
			"Example:\n  shunt status --json | jq '.ports[] | select(.accelerated | not)'",
		Flags: append(configFlags(), runDirFlag(), &cli.BoolFlag{Name: "json", Usage: "print JSON"}),
		Action: func(c *cli.Context) error {
			conf, err := loadConfig(c)
			if err != nil {
				return err
			}
			runDir, err := conf.RunDir()
			if err != nil {
				return err
			}
			status, err := queryNode(c.Context, runDir)
			if err != nil {
				return err
			}
			if c.Bool("json") {
				err = printJSON(c.App.Writer, status)
			} else {
				err = status.print(c.App.Writer)
			}
			if len(status.Problems) > 0 {
				return errors.Join(err, errors.New(strings.Join(status.Problems, "\n")))
			}
			return err
		},
	}
}

// queryNode fails only if no agent answers.
func queryNode(ctx context.Context, runDir string) (nodeStatus, error) {
	l2, l2Err := queryIfRunning[admin.SwitchStatus](ctx, runDir, admin.L2)
	l3, l3Err := queryIfRunning[admin.RoutingStatus](ctx, runDir, admin.L3)
	dhcp, dhcpErr := queryIfRunning[admin.DHCPStatus](ctx, runDir, admin.DHCP)
	metadata, metadataErr := queryIfRunning[admin.MetadataStatus](ctx, runDir, admin.Metadata)
	metering, meteringErr := queryIfRunning[admin.MeteringStatus](ctx, runDir, admin.Metering)
	err := cmp.Or(l2Err, l3Err, dhcpErr, metadataErr, meteringErr)
	if l2 == nil && l3 == nil && dhcp == nil && metadata == nil && metering == nil {
		return nodeStatus{}, cmp.Or(err, fmt.Errorf("no agent is running: nothing listens in %s; "+
			"if they use another folder, pass their --config-file, or --run-dir", runDir))
	}
	status := nodeStatus{SwitchStatus: l2, L3: l3, DHCP: dhcp, Metadata: metadata, Metering: metering, Problems: []string{}}
	if err != nil {
		status.Problems = append(status.Problems, err.Error())
	}
	if l2 != nil {
		status.noteProblems(admin.L2, l2.Status, slices.Concat(failedPorts(l2.Ports), failedServices(l2.Services), failedNetworkLog(l2.NetworkLog)))
	}
	if l3 != nil {
		status.noteProblems(admin.L3, l3.Status, slices.Concat(failedRouters(l3.Routers), failedNetworkLog(l3.NetworkLog)))
	}
	if dhcp != nil {
		status.noteProblems(admin.DHCP, dhcp.Status, failedNetworks(dhcp.Networks))
	}
	if metadata != nil {
		status.noteProblems(admin.Metadata, metadata.Status, nil)
	}
	if metering != nil {
		status.noteProblems(admin.Metering, metering.Status, nil)
	}
	return status, nil
}

func (s *nodeStatus) noteProblems(agent admin.Agent, status admin.Status, failures []string) {
	var problems []string
	if source := status.Source; !source.Connected {
		problems = append(problems, fmt.Sprintf("not connected to %s: %s", source.Location, source.Error))
	} else if source.Error != "" {
		problems = append(problems, source.Error)
	}
	// The sync error is often one of the failures, but for the name.
	_, cause, _ := strings.Cut(status.Sync.Error, ": ")
	repeated := slices.ContainsFunc(failures, func(f string) bool { return f == status.Sync.Error || cause != "" && strings.HasSuffix(f, "): "+cause) })
	if status.Sync.Error != "" && !repeated {
		problems = append(problems, status.Sync.Error)
	}
	for _, problem := range append(problems, failures...) {
		s.Problems = append(s.Problems, fmt.Sprintf("%s: %s", agent, problem))
	}
}

func failedPorts(ports []admin.Port) (failures []string) {
	for _, port := range ports {
		if port.State == admin.PortFailed {
			failures = append(failures, fmt.Sprintf("port %s: %s", port.Label(), port.Error))
		}
	}
	return failures
}

func failedRouters(routers []admin.Router) (failures []string) {
	for _, router := range routers {
		if router.State == admin.RouterFailed || router.State == admin.RouterRefused {
			failures = append(failures, fmt.Sprintf("router %s: %s", router.Label(), router.Error))
		}
	}
	return failures
}

func queryIfRunning[S any](ctx context.Context, runDir string, agent admin.Agent) (*S, error) {
	status, err := admin.Query[*S](ctx, runDir, agent)
	switch {
	case errors.Is(err, admin.ErrNotRunning):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return status, nil
}

func (s nodeStatus) print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	separator := ""
	begin := func(title string, status admin.Status) {
		fmt.Fprint(w, separator)
		separator = "\n"
		printAgent(w, title, status)
	}
	if s.SwitchStatus != nil {
		begin("L2 agent", s.Status)
		printField(w, "Datapath", string(s.Datapath))
		printFastPath(w, s.FastPath)
		printServices(w, s.Services)
		printNetworkLog(w, s.NetworkLog)
		printPorts(w, s.Ports)
		printPortFirewalls(w, s.Ports)
		printDrops(w, s.Ports)
	}
	if s.L3 != nil {
		begin("L3 agent", s.L3.Status)
		printNetworkLog(w, s.L3.NetworkLog)
		printRouterServices(w, s.L3.Routers)
		printRouters(w, s.L3.Routers)
		printRouterFirewalls(w, s.L3.Routers)
	}
	if s.DHCP != nil {
		begin("DHCP agent", s.DHCP.Status)
		printNetworks(w, s.DHCP.Networks)
	}
	if s.Metadata != nil {
		begin("Metadata agent", s.Metadata.Status)
		printMetadata(w, s.Metadata)
	}
	if s.Metering != nil {
		begin("Metering agent", s.Metering.Status)
		printMetering(w, s.Metering)
	}
	return w.Flush()
}

// printField keeps every line of a value in the second column.
func printField(w io.Writer, label, value string) {
	fmt.Fprintf(w, "%s\t%s\n", label, strings.ReplaceAll(value, "\n", "\n\t"))
}

func printAgent(w io.Writer, title string, status admin.Status) {
	printField(w, title, status.Host)
	source := status.Source.Kind + " " + status.Source.Location
	if !status.Source.Connected {
		source += ", NOT CONNECTED"
	} else if status.Source.Kind == "neutron" {
		source += ", connected"
	}
	printField(w, "Source", source)
	if status.Source.Error != "" {
		printField(w, "Source error", status.Source.Error)
	}
	sync := "in sync"
	if !status.Sync.InSync {
		sync = "NOT IN SYNC"
	}
	printField(w, "Sync", fmt.Sprintf("%s, revision %d", sync, status.Sync.Revision))
	if waiting := status.Sync.WaitingFor; len(waiting) > 0 {
		printField(w, "Waiting for", strings.Join(waiting, "\n"))
	}
	if status.Sync.Error != "" {
		printField(w, "Sync error", status.Sync.Error)
	}
	for _, warning := range status.Warnings {
		printField(w, "Warning", warning)
	}
}

func printFastPath(w io.Writer, fast admin.FastPath) {
	state := "on, " + fast.Hook
	if !fast.Enabled {
		state = "off: " + fast.Reason
	}
	printField(w, "Fast path", state)
	if fast.Enabled {
		printField(w, "Opening", describeOpening(fast.Opening))
	}
	for _, limit := range fast.Limits {
		printField(w, "Limit", limit)
	}
	total := fast.Hits + fast.Misses
	if total == 0 && !fast.Enabled {
		return
	}
	fmt.Fprintf(w, "Hits\t%d (%.1f%%)\n", fast.Hits, 100*float64(fast.Hits)/float64(max(total, 1)))
	fmt.Fprintf(w, "Misses\t%d\n", fast.Misses)
	reasons := slices.SortedFunc(maps.Keys(fast.MissReasons), func(a, b string) int {
		return cmp.Or(cmp.Compare(fast.MissReasons[b], fast.MissReasons[a]), cmp.Compare(a, b))
	})
	for _, reason := range reasons {
		if count := fast.MissReasons[reason]; count > 0 {
			fmt.Fprintf(w, "  %s\t%d (%.1f%%)\n", reason, count, 100*float64(count)/float64(total))
		}
	}
	if fast.OverLimit > 0 {
		fmt.Fprintf(w, "Over a limit\t%d\n", fast.OverLimit)
	}
}

func describeOpening(opening admin.Opening) string {
	state := "on"
	if !opening.Enabled {
		state = "off: " + opening.Reason
		if opening.Opened+opening.TableFull+opening.Disagreements == 0 {
			return state
		}
	}
	return fmt.Sprintf("%s; %d opened, %d found the table full, %d refused by the self-check",
		state, opening.Opened, opening.TableFull, opening.Disagreements)
}

func printPorts(w io.Writer, ports []admin.Port) {
	if len(ports) == 0 {
		printField(w, "Ports", "none")
		return
	}
	fmt.Fprintln(w, "\nPORT\tNAME\tADDRESSES\tDEVICE\tSTATE\tNETWORK\tVLAN\tHIT RATE\tPATH")
	for _, port := range ports {
		vlan := ""
		if port.LocalVLAN != 0 {
			vlan = strconv.Itoa(int(port.LocalVLAN))
		}
		printRow(w, string(port.ID), port.Name.Short(), joinAddresses(port.Addresses), port.Device, string(port.State),
			cmp.Or(port.NetworkName.Short(), string(port.Network)), vlan,
			hitRate(port.Acceleration), cmp.Or(port.Error, describePath(port.Acceleration)))
	}
}

func printRouters(w io.Writer, routers []admin.Router) {
	if len(routers) == 0 {
		printField(w, "Routers", "none")
		return
	}
	for _, router := range routers {
		for _, warning := range router.Warnings {
			printField(w, "Warning", fmt.Sprintf("router %s: %s", router.Label(), warning))
		}
	}
	fmt.Fprintln(w, "\nROUTER\tNAME\tSTATE\tKIND\tINTERFACES\tGATEWAY\tFLOATING IPS\tHIT RATE\tPATH")
	for _, router := range routers {
		printRow(w, string(router.ID), router.Name.Short(), string(router.State), describeKind(router), strconv.Itoa(router.Interfaces),
			yesOrNo(router.Gateway), strconv.Itoa(router.FloatingIPs), hitRate(router.Acceleration), cmp.Or(router.Error, describePath(router.Acceleration)))
	}
	printVPNConnections(w, routers)
}

func joinAddresses(addresses []netip.Addr) string {
	texts := make([]string, len(addresses))
	for i, address := range addresses {
		texts[i] = address.String()
	}
	return strings.Join(texts, ",")
}

func yesOrNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}

// describeKind is one word, so that the table can be cut into columns.
func describeKind(router admin.Router) string {
	var parts []string
	switch {
	case router.Central:
		parts = append(parts, "dvr_snat")
	case router.Distributed:
		parts = append(parts, "dvr")
	}
	if router.HAState != model.HANone {
		parts = append(parts, "ha:"+string(router.HAState))
	}
	return cmp.Or(strings.Join(parts, ","), "legacy")
}

func hitRate(acceleration admin.Acceleration) string {
	total := acceleration.Hits + acceleration.Misses
	if total == 0 {
		return ""
	}
	return fmt.Sprintf("%.1f%%", 100*float64(acceleration.Hits)/float64(total))
}

func describePath(acceleration admin.Acceleration) string {
	switch {
	case acceleration.Accelerated && acceleration.Reason != "":
		return "fast, but " + acceleration.Reason
	case acceleration.Accelerated:
		return "fast"
	case acceleration.Reason != "":
		return "slow: " + acceleration.Reason
	}
	return "slow"
}

// printRow keeps a row on one line and in its columns, whatever its cells hold.
func printRow(w io.Writer, cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(strings.Join(strings.FieldsFunc(cell, unicode.IsControl), " "), "-")
	}
	fmt.Fprintln(w, strings.Join(cells, "\t"))
}
