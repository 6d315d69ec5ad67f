package ruleset

import (
	"strings"
	"testing"
)

func TestWhichRulesAreForeignToBridgedPackets(t *testing.T) {
	bridges := Bridges{Prefix: "qbr", Owners: []Owner{{Prefix: "own-"}}}
	const ours = "-A FORWARD -j own-FORWARD"
	for name, test := range map[string]struct{ table, rules, want string }{
		"the owner's alone":     {"filter", ours, ""},
		"the node's own input":  {"filter", "-A INPUT -j DROP;" + ours, ""},
		"after the owner's":     {"filter", ours + ";-A FORWARD -j REJECT", ""},
		"for another device":    {"filter", "-A FORWARD -o docker0 -j DROP;-A FORWARD -i virbr+ -j OTHER;-A OTHER -j DROP;" + ours, ""},
		"one that only accepts": {"filter", "-A FORWARD -j OTHER;-A OTHER -p tcp -j ACCEPT;-A OTHER -j RETURN;" + ours, ""},
		"a closed port":         {"filter", "-A FORWARD -p tcp -m tcp --dport 25 -j DROP;" + ours, "-t filter -A FORWARD -p tcp -m tcp --dport 25 -j DROP"},
		"in another chain":      {"filter", "-A FORWARD -j OTHER;-A OTHER -j LOG;" + ours, "-t filter -A OTHER -j LOG"},
		"by a goto":             {"filter", "-A FORWARD -g OTHER;" + ours, "-t filter -A FORWARD -g OTHER"},
		"for all but a device":  {"filter", "-A FORWARD ! -i docker0 -j DROP;" + ours, "-t filter -A FORWARD ! -i docker0 -j DROP"},
		"by a short wildcard":   {"filter", "-A FORWARD -i q+ -j DROP;" + ours, "-t filter -A FORWARD -i q+ -j DROP"},
		"for one bridge":        {"filter", "-A FORWARD -o qbr12 -j DROP;" + ours, "-t filter -A FORWARD -o qbr12 -j DROP"},
		"the policy":            {"filter", "", "-t filter -P FORWARD DROP"},
		"a return to it":        {"filter", "-A FORWARD -p udp -j RETURN;" + ours, "-t filter -A FORWARD -p udp -j RETURN"},
		"a helper":              {"raw", "-A PREROUTING -j own-FORWARD;-A PREROUTING -j CT --helper sip", "-t raw -A PREROUTING -j CT --helper sip"},
		"a way round the zones": {"raw", "-A PREROUTING -p udp -j ACCEPT", "-t raw -A PREROUTING -p udp -j ACCEPT"},
	} {
		saved := "*" + test.table + "\n:INPUT ACCEPT\n:PREROUTING ACCEPT\n:FORWARD DROP\n:OTHER -\n:own-FORWARD -\n-A own-FORWARD -j DROP\n"
		rules, err := Parse(saved + strings.ReplaceAll(test.rules, ";", "\n") + "\nCOMMIT\n")
		if got := bridges.Foreign(rules); err != nil || got != test.want {
			t.Errorf("%s: found %q (%v), want %q", name, got, err, test.want)
		}
	}
}
