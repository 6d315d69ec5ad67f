package ovs

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/flows"
)

// Attachment is a port as ovs-vswitchd has it open.
type Attachment struct {
	Name, Bridge string
	OFPort       model.OFPort
	// Peer is set for a tunnel port.
	Peer netip.Addr
	// datapathPort is the port's number in datapath actions. A patch port has none.
	datapathPort string
}

// IsUplink reports whether the port can lead off the node, if its bridge is a physical one.
func (a Attachment) IsUplink() bool { return a.Name != a.Bridge && a.datapathPort != "none" }

var (
	bridgePattern     = regexp.MustCompile(`^\s+(\S+):$`)
	attachmentPattern = regexp.MustCompile(`^\s+(\S+) (\d+)/(\w+):(?:.*remote_ip=([0-9a-f.:]+))?`)
)

// Attachments lists the ports of the bridges on one datapath.
func (s *Switchd) Attachments(ctx context.Context, datapath model.Datapath) ([]Attachment, error) {
	shown, err := s.Call(ctx, "dpif/show")
	return parseAttachments(shown, datapath), err
}

func parseAttachments(shown string, datapath model.Datapath) (all []Attachment) {
	var current, bridge string
	for line := range strings.SplitSeq(shown, "\n") {
		if kind, _, found := strings.Cut(line, "@ovs-"); found {
			current = kind
		} else if name := bridgePattern.FindStringSubmatch(line); name != nil {
			bridge = name[1]
		} else if port := attachmentPattern.FindStringSubmatch(line); port != nil && current == string(datapath) {
			number, _ := strconv.ParseUint(port[2], 10, 32) // The pattern admits only digits.
			peer, _ := netip.ParseAddr(port[4])             // Other ports have none.
			all = append(all, Attachment{port[1], bridge, model.OFPort(number), peer, port[3]})
		}
	}
	return all
}

// Trace is the way of one packet through the bridges.
type Trace struct {
	Hits []flows.Hit
	// Tunnels are the tunnel ports to which the packet is output.
	Tunnels []model.OFPort
	// Bonded says that the packet goes to a bond, whose member only the datapath picks.
	Bonded bool
	// Failure is why OVS cannot do what the flows ask.
	Failure string

	datapathActions []string
}

// Reaches reports whether the datapath outputs the packet to a port that is no tunnel.
func (t *Trace) Reaches(port Attachment) bool {
	return port.datapathPort != "" && slices.Contains(t.datapathActions, port.datapathPort)
}

// Trace asks what becomes of a packet, given as a flow in the syntax of ovs-ofctl. Conntrack is taken to call it new.
// Nothing is sent and nothing is learned.
func (s *Switchd) Trace(ctx context.Context, in Attachment, packet string) (*Trace, error) {
	text, err := s.Call(ctx, "ofproto/trace", in.Bridge, fmt.Sprintf("in_port=%d,%s", in.OFPort, packet))
	if err != nil {
		return nil, err
	}
	trace := parseTrace(text)
	if len(trace.datapathActions) == 0 {
		return nil, fmt.Errorf("ofproto/trace: no datapath actions in %q", text)
	}
	return trace, nil
}

var (
	hitPattern = regexp.MustCompile(`^(\d+)\. (?:(?:(\S+), )?priority (\d+)|No match)`)
	// innermostPattern matches the arguments of a datapath action that hold no further ones.
	innermostPattern = regexp.MustCompile(`\([^()]*\)`)
)

func parseTrace(text string) *Trace {
	trace := new(Trace)
	var lastOutput model.OFPort
	// inFlow says that the lines are the actions of the last hit. Those that follow a nested table are not kept.
	inFlow := false
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		_, _ = fmt.Sscanf(line, "output:%d", &lastOutput) // Most lines are something else.
		hit := hitPattern.FindStringSubmatch(line)
		actions, final := strings.CutPrefix(line, "Datapath actions: ")
		switch {
		case hit != nil:
			table, _ := strconv.ParseUint(hit[1], 10, 8) // The pattern admits only digits.
			priority, _ := strconv.ParseUint(hit[3], 10, 16)
			trace.Hits = append(trace.Hits, flows.Hit{Table: flows.TableID(table), Priority: uint16(priority), Match: hit[2]})
			inFlow = hit[3] != ""
		case final:
			for innermostPattern.MatchString(actions) {
				actions = innermostPattern.ReplaceAllString(actions, "")
			}
			trace.datapathActions = append(trace.datapathActions, strings.Split(actions, ",")...)
		case line == "-> output to kernel tunnel", line == "-> output to native tunnel":
			trace.Tunnels = append(trace.Tunnels, lastOutput)
		case line == ">> native tunnel routing failed" && len(trace.Tunnels) > 0:
			trace.Tunnels, trace.Failure = trace.Tunnels[:len(trace.Tunnels)-1], "no route to the tunnel peer"
		case strings.HasPrefix(line, ">>>>"):
			trace.Failure = strings.Trim(line, "<> ")
		case line == "":
			inFlow = false
		case inFlow && !strings.HasPrefix(line, "->") && !strings.HasPrefix(line, ">>"):
			last := &trace.Hits[len(trace.Hits)-1]
			last.Actions = append(last.Actions, line)
		}
	}
	trace.Bonded = slices.Contains(trace.datapathActions, "hash") || slices.Contains(trace.datapathActions, "lb_output")
	return trace
}
