package flows

import (
	"fmt"
	"net/netip"
	"strings"

	"shunt/agent/model"
)

// action is one OpenFlow action, in the syntax of ovs-ofctl. Only numbers and addresses are ever put into one.
type action string

const (
	normal   action = "NORMAL"
	pushVLAN action = "push_vlan:0x8100"
	popVLAN  action = "pop_vlan"
	// untag leaves a frame without a tag, whether it had one or not.
	untag action = "load:0->NXM_OF_VLAN_TCI[]"
)

func actionf(format string, args ...any) action { return action(fmt.Sprintf(format, args...)) }

func joinActions(actions []action) string {
	if len(actions) == 0 {
		return "drop"
	}
	texts := make([]string, len(actions))
	for i, a := range actions {
		texts[i] = string(a)
	}
	return strings.Join(texts, ",")
}

// low16 names the bits of a register that hold a port number or a zone.
func (r register) low16() string { return fmt.Sprintf("NXM_NX_REG%d[0..15]", r) }

func resubmit(table TableID) action   { return actionf("resubmit(,%d)", table) }
func output(port model.OFPort) action { return actionf("output:%d", port) }
func outputToPort() action            { return actionf("output:%s", regPort.low16()) }

func setPort(port model.OFPort) action       { return actionf("set_field:%d->reg%d", port, regPort) }
func setNetwork(vlan model.LocalVLAN) action { return actionf("set_field:%d->reg%d", vlan, regNetwork) }
func setLocation(port model.OFPort) action   { return actionf("set_field:%d->reg%d", port, regLocation) }
func setTunnelID(id model.SegmentID) action  { return actionf("set_field:%d->tun_id", id) }
func setRouted() action                      { return actionf("set_field:1->reg%d", regRouted) }

func setSourceMAC(address model.MAC) action      { return actionf("set_field:%s->eth_src", address) }
func setDestinationMAC(address model.MAC) action { return actionf("set_field:%s->eth_dst", address) }

// copyTo takes a copy of the packet through a table, and leaves the packet itself as it is.
func copyTo(table TableID) action { return actionf("clone(%s)", resubmit(table)) }

// setVLAN changes the tag that a frame has.
func setVLAN[ID model.LocalVLAN | model.SegmentID](id ID) action {
	return actionf("set_field:%d->vlan_vid", tagged(id).value)
}

// loadVLAN leaves a frame with exactly one tag, whether it had none or one that carried only a priority.
func loadVLAN(vlan model.LocalVLAN) action {
	return actionf("load:%#x->NXM_OF_VLAN_TCI[]", tagged(vlan).value)
}

func track(next TableID) action { return actionf("ct(table=%d,zone=%s)", next, regNetwork.low16()) }
func commit() action            { return actionf("ct(commit,zone=%s)", regNetwork.low16()) }

// commitOpener is commit, and stores in the connection which MAC has opened it.
func commitOpener(address model.MAC) action {
	return actionf("ct(commit,zone=%s,exec(set_field:%#x->ct_label))", regNetwork.low16(), address[:])
}

// The two clauses of every conjunction.
const (
	memberClause = 1
	ruleClause   = 2
)

const conjunctionPrefix = "conjunction("

func conjunction(id ConjunctionID, clause int) action {
	return actionf("%s%d,%d/2)", conjunctionPrefix, id, clause)
}

// learnLocation notes in tableLocate that the source MAC is behind the input port.
func learnLocation(vlan model.LocalVLAN) action {
	return actionf("learn(table=%d,priority=%d,hard_timeout=%d,cookie=%#x,limit=%d,"+
		"NXM_NX_REG%d[],NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],load:NXM_OF_IN_PORT[]->%s)",
		tableLocate, priorityLearned, learnedLifetime, learnedCookieOf(vlan), learnedLimit, regNetwork, regLocation.low16())
}

// learnRemote notes in tableUnicast that the source MAC is behind the input tunnel.
func learnRemote() action {
	return actionf("learn(table=%d,priority=%d,hard_timeout=%d,cookie=%#x,"+
		"NXM_OF_VLAN_TCI[0..11],NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],"+
		"load:0->NXM_OF_VLAN_TCI[],load:NXM_NX_TUN_ID[]->NXM_NX_TUN_ID[],output:OXM_OF_IN_PORT[])",
		tableUnicast, priorityEntry, learnedLifetime, learnedCookie)
}

// answerARP turns a request into its reply and sends that back.
func answerARP(owner model.MAC, ip netip.Addr) []action {
	return []action{
		"set_field:2->arp_op",
		"move:NXM_NX_ARP_SHA[]->NXM_NX_ARP_THA[]",
		"move:NXM_OF_ARP_SPA[]->NXM_OF_ARP_TPA[]",
		"move:NXM_OF_ETH_SRC[]->NXM_OF_ETH_DST[]",
		actionf("set_field:%s->arp_sha", owner),
		actionf("set_field:%s->arp_spa", ip),
		setSourceMAC(owner),
		"IN_PORT",
	}
}
