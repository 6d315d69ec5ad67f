package ruleset

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
)

// Packet is the first packet of a connection, as rules see and change it.
type Packet struct {
	// In and Out name devices.
	In, Out             string
	Protocol            model.Protocol
	Source, Destination netip.AddrPort
	Mark                uint32

	connectionMark uint32
	translated     bool
	untracked      bool
}

// Decision is the rule that ended a walk. It is zero if the chain's policy accepted the packet.
type Decision struct {
	// Target is ACCEPT, DROP, REJECT, DNAT, SNAT or REDIRECT.
	Target string
	Chain  string
	// Rule is empty if the chain's policy decided.
	Rule string
	// Via is the last rule with a condition on the way to one that drops everything.
	Via string
}

func (d Decision) String() string {
	if d.Rule == "" {
		return fmt.Sprintf("-P %s %s", d.Chain, d.Target)
	}
	if d.Via != "" {
		return fmt.Sprintf("%s, and then -A %s %s", d.Via, d.Chain, d.Rule)
	}
	return fmt.Sprintf("-A %s %s", d.Chain, d.Rule)
}

// Drops reports whether the packet goes no further.
func (d Decision) Drops() bool { return d.Target == "DROP" || d.Target == "REJECT" }

// Walk takes a packet through a built-in chain of one table. It knows addresses, ports, marks and NAT. At a
// rule that it cannot judge it returns an error, and does not guess.
func (r Ruleset) Walk(table, chain string, p *Packet) (Decision, error) {
	if table == "nat" && p.untracked {
		return Decision{}, nil
	}
	decision, err := r[table].walk(chain, p)
	if builtIn := r[table][chain]; err == nil && decision.Target == "" && builtIn != nil && builtIn.Policy == "DROP" {
		decision = Decision{Target: builtIn.Policy, Chain: chain}
	}
	return decision, err
}

// walk needs no limit on its depth: the kernel refuses chains that form a loop.
func (t Table) walk(chain string, p *Packet) (Decision, error) {
	for _, text := range t.Rules(chain) {
		conditions, target, arguments := parseRule(text)
		decision := Decision{Target: target, Chain: chain, Rule: text}
		if slices.Contains([]string{"", "LOG", "NFLOG"}, target) && !slices.ContainsFunc(conditions, option.isGoto) {
			continue
		}
		matches, err := p.matches(conditions)
		switch {
		case err != nil:
		case !matches:
			continue
		case target == "RETURN":
			return Decision{}, nil
		case t[target] != nil:
			inner, err := t.walk(target, p)
			if inner.Drops() && inner.Rule == "-j "+inner.Target && len(conditions) > 0 && inner.Via == "" {
				inner.Via = decision.String()
			}
			if err != nil || inner.Target != "" {
				return inner, err
			}
		case target == "CT":
			_, untracked := arguments["--notrack"]
			p.untracked = p.untracked || untracked
		case target == "MARK", target == "CONNMARK":
			err = p.setMark(target, arguments)
		case target == "DNAT", target == "SNAT", target == "REDIRECT":
			if err = p.translate(target, arguments); err == nil {
				return decision, nil
			}
		case target == "ACCEPT", decision.Drops():
			return decision, nil
		default:
			err = fmt.Errorf("unknown target %s", target)
		}
		if err != nil {
			return Decision{}, fmt.Errorf("cannot judge the rule %q: %w", decision, err)
		}
	}
	return Decision{}, nil
}

// option is one condition of a rule. module is the match extension that it belongs to.
type option struct {
	module, name, value string
	negated             bool
}

func (o option) isGoto() bool { return o.name == "-g" }

var wordPattern = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

func parseRule(text string) (conditions []option, target string, arguments map[string]string) {
	arguments = map[string]string{}
	var module string
	for words := wordPattern.FindAllString(text, -1); len(words) > 0; {
		o := option{module: module, negated: words[0] == "!" && len(words) > 1}
		if o.negated {
			words = words[1:]
		}
		o.name, words = words[0], words[1:]
		if len(words) > 0 && (o.name == "--comment" || words[0] != "!" && words[0][0] != '-') {
			o.value, words = words[0], words[1:]
		}
		switch {
		case target != "":
			arguments[o.name] = o.value
		case o.name == "-j":
			target = o.value
		case o.name == "-m" && slices.Contains(knownModules, o.value):
			module = o.value
		case o.name != "--comment":
			conditions = append(conditions, o)
		}
	}
	return conditions, target, arguments
}

// otherSpellings are those of /etc/protocols that Neutron lacks.
var otherSpellings = map[string]string{"ipencap": "4", "ipv6": "41", "ipip": "94"}

var knownModules = []string{"comment", "tcp", "udp", "sctp", "dccp", "mark", "connmark", "conntrack", "state"}

// matches fails only if the outcome hangs on a condition that it does not know.
func (p *Packet) matches(conditions []option) (bool, error) {
	var unknown error
	for _, o := range conditions {
		holds, err := p.holds(o)
		if err == nil && holds == o.negated {
			return false, nil
		}
		unknown = cmp.Or(unknown, err)
	}
	return unknown == nil, unknown
}

func (p *Packet) holds(o option) (bool, error) {
	switch o.name {
	case "-s", "-d":
		prefix, err := netip.ParsePrefix(o.value)
		return prefix.Contains(map[string]netip.AddrPort{"-s": p.Source, "-d": p.Destination}[o.name].Addr()), err
	case "-i", "-o":
		device := map[string]string{"-i": p.In, "-o": p.Out}[o.name]
		start, wildcard := strings.CutSuffix(o.value, "+")
		return device == o.value || wildcard && strings.HasPrefix(device, start), nil
	case "-p":
		protocol, err := model.ProtocolNamed(cmp.Or(otherSpellings[o.value], o.value))
		return protocol == p.Protocol, err
	case "--sport", "--dport":
		port := map[string]netip.AddrPort{"--sport": p.Source, "--dport": p.Destination}[o.name].Port()
		ports, err := ParsePorts(o.value, ":")
		return ports.Min <= port && port <= ports.Max, err
	case "--mark":
		value, mask, err := parseMark(o.value)
		return map[string]uint32{"mark": p.Mark, "connmark": p.connectionMark}[o.module]&mask == value, err
	case "--ctstate", "--state":
		states := strings.Split(o.value, ",")
		if p.untracked {
			return slices.Contains(states, "UNTRACKED"), nil
		}
		return slices.Contains(states, "NEW") || p.translated && slices.Contains(states, "DNAT"), nil
	}
	return false, fmt.Errorf("unknown condition %s %s", o.name, o.value)
}

func (p *Packet) setMark(target string, arguments map[string]string) error {
	mark := map[string]*uint32{"MARK": &p.Mark, "CONNMARK": &p.connectionMark}[target]
	if text, set := arguments["--set-xmark"]; set {
		value, mask, err := parseMark(text)
		*mark = *mark&^mask ^ value
		return err
	}
	packetMask, _, packetErr := parseMark(arguments["--nfmask"])
	connectionMask, _, connectionErr := parseMark(arguments["--ctmask"])
	if _, save := arguments["--save-mark"]; save {
		p.connectionMark = p.connectionMark&^connectionMask ^ p.Mark&packetMask
	} else {
		p.Mark = p.Mark&^packetMask ^ p.connectionMark&connectionMask
	}
	return errors.Join(packetErr, connectionErr)
}

// translate keeps the source port, which the kernel may replace with any.
func (p *Packet) translate(target string, arguments map[string]string) error {
	end, to := &p.Destination, arguments["--to-destination"]
	switch target {
	case "SNAT":
		end, to = &p.Source, arguments["--to-source"]
	case "REDIRECT":
		return nil
	}
	address, mapping, mapped := strings.Cut(to, ":")
	addr, err := netip.ParseAddr(address)
	port := end.Port()
	if mapped && err == nil {
		port, err = mapPort(port, mapping)
	}
	*end, p.translated = netip.AddrPortFrom(addr, port), p.translated || target == "DNAT"
	return err
}

// mapPort applies "PORT", or "MIN-MAX/BASE", which shifts a range.
func mapPort(port uint16, mapping string) (uint16, error) {
	text, baseText, shifted := strings.Cut(mapping, "/")
	ports, err := ParsePorts(text, "-")
	switch {
	case err != nil || ports.Min == ports.Max:
		return ports.Min, err
	case shifted:
		base, err := strconv.ParseUint(baseText, 10, 16)
		return ports.Min + uint16(uint32(port-uint16(base))%(uint32(ports.Max-ports.Min)+1)), err
	case ports.Min <= port && port <= ports.Max:
		return port, nil
	}
	return 0, errors.New("the kernel picks the port")
}

// ParsePorts is the inverse of FormatPorts.
func ParsePorts(text, separator string) (model.PortRange, error) {
	first, last, _ := strings.Cut(text, separator)
	low, lowErr := strconv.ParseUint(first, 10, 16)
	high, highErr := strconv.ParseUint(cmp.Or(last, first), 10, 16)
	return model.PortRange{Min: uint16(low), Max: uint16(high)}, cmp.Or(lowErr, highErr)
}

func parseMark(text string) (value, mask uint32, err error) {
	valueText, maskText, _ := strings.Cut(text, "/")
	v, valueErr := strconv.ParseUint(valueText, 0, 32)
	m, maskErr := strconv.ParseUint(cmp.Or(maskText, "0xffffffff"), 0, 32)
	return uint32(v), uint32(m), cmp.Or(valueErr, maskErr)
}

// ProtocolName returns the name of a protocol that has ports, which is also that of its match, or "".
func ProtocolName(protocol model.Protocol) string { return protocolNames[protocol] }

var protocolNames = map[model.Protocol]string{model.TCP: "tcp", model.UDP: "udp", model.SCTP: "sctp", model.DCCP: "dccp"}

// FormatPorts spells a port or a range, with ":" in a match and "-" in a target.
func FormatPorts(ports model.PortRange, separator string) string {
	if ports.Min == ports.Max {
		return fmt.Sprint(ports.Min)
	}
	return fmt.Sprintf("%d%s%d", ports.Min, separator, ports.Max)
}
