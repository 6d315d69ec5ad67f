package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"strconv"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/diagnose/trace"
	"shunt/agent/model"
)

func traceCommand() *cli.Command {
	return &cli.Command{
		Name:  "trace",
		Usage: "say what would happen to a packet on this node",
		Description: `Follows the first packet of a connection through security groups, routers and tunnels, without sending it.
Where the packet leaves the node, prints the command for the next one. Exits non-zero if it would be dropped.

Examples:
   shunt trace --from tap3f2a81c0-5e --to 10.0.0.7 --proto tcp --port 443
   shunt trace --from 198.51.100.9 --to 203.0.113.10 --proto icmp
   shunt trace --from web --to 224.0.0.18 --proto vrrp`,
		Flags: append([]cli.Flag{
			&cli.StringFlag{Name: "from", Usage: "the sending `PORT`: " + admin.PortForms + "; or the address of a sender elsewhere"},
			&cli.StringFlag{Name: "to", Usage: "the destination `ADDRESS`, which may be multicast"},
			&cli.StringFlag{Name: "proto", Value: "tcp", Usage: "the `PROTOCOL`: a name such as udp, icmp or vrrp, or a number"},
			&cli.StringFlag{Name: "port", Usage: "the destination port `NUMBER`, for a protocol that has ports"},
			&cli.StringFlag{Name: "source", Usage: "the source `ADDRESS`, if not the port's first"},
			&cli.StringFlag{Name: "source-port", Usage: "the source port `NUMBER`, if not 49152"},
			&cli.StringFlag{Name: "source-mac", Usage: "the source `MAC`, if not the one that goes with the source address"},
			&cli.BoolFlag{Name: "arriving", Usage: "the sender is elsewhere, even if a port here may use its address"},
			&cli.StringFlag{Name: "via", Usage: "the `ADDRESS` or MAC of the sender's next hop"},
			&cli.StringFlag{Name: "network", Usage: "the sender's `NETWORK`, by its name or id, if its address is on several"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
			runDirFlag(),
		}, configFlags()...),
		Action: runTrace,
	}
}

func runTrace(c *cli.Context) error {
	request, err := traceRequest(c)
	if err != nil {
		return usageError(c, err, false)
	}
	conf, err := loadConfig(c)
	if err != nil {
		return err
	}
	runDir, err := conf.RunDir()
	if err != nil {
		return err
	}
	result, err := trace.Run(c.Context, runDir, request)
	if err != nil {
		return err
	}
	if c.Bool("json") {
		encoder := json.NewEncoder(c.App.Writer)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(result)
	} else {
		err = printTrace(c.App.Writer, result)
	}
	switch last := result.Steps[len(result.Steps)-1]; result.Verdict {
	case trace.Dropped:
		return errors.Join(err, fmt.Errorf("the packet is dropped: %s", last.Detail))
	case trace.Unknown:
		return errors.Join(err, fmt.Errorf("cannot tell what becomes of the packet: %s", last.Detail))
	}
	return err
}

func traceRequest(c *cli.Context) (request trace.Request, err error) {
	if c.String("from") == "" || c.String("to") == "" {
		return request, errors.New("give --from and --to")
	}
	address := func(flag string) netip.Addr {
		addr, parseErr := netip.ParseAddr(c.String(flag))
		if c.IsSet(flag) && (parseErr != nil || addr.Zone() != "") {
			err = fmt.Errorf("--%s: %q is not an IP address", flag, c.String(flag))
		}
		return addr.Unmap()
	}
	port := func(flag string) uint16 {
		number, parseErr := strconv.ParseUint(c.String(flag), 10, 16)
		if c.IsSet(flag) && (parseErr != nil || number == 0) {
			err = fmt.Errorf("--%s: %q is not a number from 1 to %d", flag, c.String(flag), math.MaxUint16)
		}
		return uint16(number)
	}
	request = trace.Request{
		From: c.String("from"), To: address("to"), Protocol: c.String("proto"), Port: port("port"),
		Source: address("source"), SourcePort: port("source-port"), Via: c.String("via"), Network: c.String("network"),
		Arriving: c.Bool("arriving"),
	}
	if c.IsSet("source-mac") && err == nil {
		if request.SourceMAC, err = model.ParseMAC(c.String("source-mac")); err != nil {
			err = fmt.Errorf("--source-mac: %w", err)
		}
	}
	return request, err
}

func printTrace(out io.Writer, result *trace.Result) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if result.Packet.Source.IsValid() {
		printRow(w, "Packet", result.Packet.String())
	}
	for _, step := range result.Steps {
		printField(w, "  "+string(step.Stage), step.Detail)
	}
	printRow(w, "Verdict", string(result.Verdict))
	if fast := result.FastPath; fast != nil {
		printRow(w, "Fast path", describeFastPath(fast))
		for _, permit := range fast.AllowedBy {
			printRow(w, "Allowed by", permit.String())
		}
	}
	if next := result.Next; next != nil {
		printField(w, "Next", describeNext(next))
	}
	for _, warning := range result.Warnings {
		printRow(w, "Warning", warning)
	}
	return w.Flush()
}

func describeNext(next *trace.Next) string {
	where := "if the next hop is on another node, there"
	switch {
	case next.Host != "":
		where = "on " + model.Name(next.Host).String()
	case len(next.Peers) == 1:
		where = "on the node with " + next.Peers[0].String()
	case len(next.Peers) > 1:
		where = "on the nodes with " + joinAddresses(next.Peers)
	}
	return where + ":\n" + next.Command
}

var openings = map[trace.Opening]string{
	trace.Opens:     "the connection opens in the fast path",
	trace.Follows:   "it follows a connection that is open in the fast path",
	trace.Answers:   "it answers a connection that is open in the fast path",
	trace.Stateless: "no port on its way is stateful",
}

func describeFastPath(fast *trace.FastPath) string {
	switch {
	case fast.Unknown:
		return "unknown: " + fast.Reason
	case !fast.Accelerated:
		return "no: " + fast.Reason
	case fast.Opening != "" && !fast.PathLeased:
		return "yes, once OVS has forwarded a packet between these two MACs: " + openings[fast.Opening]
	case fast.Opening == trace.Opens || fast.Opening == trace.Stateless:
		return "yes, from the first packet: " + openings[fast.Opening]
	case fast.Opening != "":
		return "yes, " + openings[fast.Opening]
	case fast.Leased:
		return "yes, and the flow is in the cache now"
	case fast.NotOpening != "":
		return "yes, once the connection is established; it does not open in the fast path: " + fast.NotOpening
	default:
		return "yes, once the connection is established"
	}
}
