package plan

import (
	"strings"

	"shunt/agent/linux/iptables/ruleset"
)

// Purpose says what one of the L3 agent's rules is for.
type Purpose string

// The purposes of rules that decide. Other rules have none.
const (
	ForFloatingIP     Purpose = "floating IP"
	ForPortForwarding Purpose = "port forwarding"
	ForGateway        Purpose = "gateway SNAT"
	ForAddressScope   Purpose = "address scope"
	ForMetadata       Purpose = "metadata proxy"
)

// PurposeOf tells the rule's purpose from its chain.
func PurposeOf(d ruleset.Decision) Purpose {
	chain, owned := strings.CutPrefix(d.Chain, own)
	switch {
	case !owned:
		return ""
	case d.Target == "REDIRECT", chain == "INPUT":
		return ForMetadata
	case chain == "float-snat", chain == "PREROUTING" && d.Target == "DNAT":
		return ForFloatingIP
	case strings.HasPrefix(chain, "pf-"):
		return ForPortForwarding
	case chain == "snat":
		return ForGateway
	case chain == "scope":
		return ForAddressScope
	}
	return ""
}
