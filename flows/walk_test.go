package flows

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// walker takes one IP packet through the integration bridge's tables, as the kernel datapath would.
type walker struct {
	policy.Packet
	inPort   model.OFPort
	vlan     uint16
	mark     uint32
	fragment bool
	// userspace says that conntrack hands fragments on as they are.
	userspace bool
	// conntrack is the state that conntrack gives the packet if it is asked. Its connection has no label.
	conntrack ctState
	// first is the first packet of that connection.
	first policy.Packet

	regs  [16]uint32
	state ctState
	zone  model.LocalVLAN
	fate
}

// fate is what has become of a packet.
type fate struct {
	Outputs          []string
	Marks            []uint32
	Lookups, Commits int
	Reports          []Report
}

// holds reports whether a state, given as the flags that are set, meets the condition.
func (s ctState) holds(state ctState) bool {
	for ; s != ""; s = s[4:] {
		if strings.Contains(string(state), string(s[1:4])) != (s[0] == '+') {
			return false
		}
	}
	return true
}

func (w *walker) meets(m match) bool {
	is := func(want, have uint32) bool { return want == 0 || want == have }
	hasMAC := func(m maskedMAC, address model.MAC) bool {
		for i := range address {
			address[i] &= m.mask[i]
		}
		return address == m.value
	}
	headers := m
	headers.conjunction, headers.state, headers.fragment, headers.srcMAC, headers.dstMAC = 0, "", "", maskedMAC{}, maskedMAC{}
	return is(uint32(m.port), w.regs[regPort]) && is(uint32(m.network), w.regs[regNetwork]) && is(uint32(m.location), w.regs[regLocation]) &&
		is(uint32(m.role), w.regs[regRole]) && (!m.anyRole || w.regs[regRole]&uint32(hinted) != 0) && is(m.mark, w.mark) &&
		(m.unset == 0 || w.regs[m.unset] == 0) && (!m.routed || w.regs[regRouted] == 1) &&
		w.regs[regGroup]&uint32(m.groupDue) == uint32(m.groupDue) &&
		w.regs[regReported]&uint32(m.unreported) == 0 && is(uint32(m.inPort), uint32(w.inPort)) && w.vlan&m.vlan.mask == m.vlan.value &&
		m.state.holds(w.state) && is(uint32(m.zone), uint32(w.zone)) && (m.fragment == "" || m.fragment != laterFragment && w.fragment == (m.fragment == anyFragment)) &&
		hasMAC(m.srcMAC, w.SourceMAC) && hasMAC(m.dstMAC, w.DestinationMAC) && headers.covers(tracked{Packet: w.Packet, first: w.first})
}

// lookUp returns the actions of the flow that decides. OpenFlow does not say which of two that tie does.
func (w *walker) lookUp(t *rapid.T, flows []Flow, table TableID) []action {
	var met []Flow
	var clauses []action
	for _, f := range flows {
		switch {
		case f.table != table || !w.meets(f.match):
		case len(f.actions) > 0 && strings.HasPrefix(string(f.actions[0]), conjunctionPrefix):
			clauses = append(clauses, f.actions...)
		default:
			met = append(met, f)
		}
	}
	met = slices.DeleteFunc(met, func(f Flow) bool {
		id := f.match.conjunction
		return id != 0 && (!slices.Contains(clauses, conjunction(id, memberClause)) || !slices.Contains(clauses, conjunction(id, ruleClause)))
	})
	if len(met) == 0 {
		return nil
	}
	best := slices.MaxFunc(met, func(a, b Flow) int { return int(a.priority) - int(b.priority) })
	for _, f := range met {
		if f.priority == best.priority && !slices.Equal(f.actions, best.actions) {
			t.Fatalf("%s and %s both match %+v", f.selector(), best.selector(), w)
		}
	}
	return best.actions
}

var actionNumber = regexp.MustCompile(`\d+`)

func (w *walker) walk(t *rapid.T, flows []Flow, table TableID, depth int) {
	if depth > 32 {
		t.Fatalf("%+v goes in circles", w)
	}
	for _, a := range w.lookUp(t, flows, table) {
		text := string(a)
		number := func(i int) uint32 {
			n, _ := strconv.ParseUint(actionNumber.FindAllString(text, i+1)[i], 10, 32)
			return uint32(n)
		}
		switch begins := func(prefix string) bool { return strings.HasPrefix(text, prefix) }; {
		case begins("resubmit("):
			w.walk(t, flows, TableID(number(0)), depth+1)
		case begins("ct(table="):
			w.state, w.zone, w.fragment = w.conntrack, model.LocalVLAN(w.regs[regNetwork]), w.fragment && w.userspace
			w.Lookups++
			w.walk(t, flows, TableID(number(0)), depth+1)
		case begins("ct(commit"):
			w.Commits++
		case begins("controller("):
			w.Reports = append(w.Reports, ReportOf(table, w.inPort, w.regs))
		case strings.HasSuffix(text, fmt.Sprint("->reg", regReported)):
			w.regs[regReported] |= number(0)
		case strings.Contains(text, fmt.Sprint("->NXM_NX_REG", regGroup)):
			w.regs[regGroup] = w.regs[regGroup]&^(1<<number(2)) | number(0)<<number(2)
		case a == "ct_clear":
			w.state, w.zone = "", 0
		case strings.HasSuffix(text, "->pkt_mark"):
			w.mark = number(0)
		case begins("set_field:") && strings.Contains(text, "->reg"):
			w.regs[number(1)] = number(0)
		case a == popVLAN, a == untag:
			w.vlan = 0
		case a == outputToPort():
			w.Outputs, w.Marks = append(w.Outputs, fmt.Sprint("output:", w.regs[regPort])), append(w.Marks, w.mark)
		case a == normal, begins("output:"):
			w.Outputs, w.Marks = append(w.Outputs, text), append(w.Marks, w.mark)
		case a == loadVLAN(vxlanNetwork.VLAN), begins("learn("), begins("move:NXM_OF_IN_PORT"), begins("set_queue:"), strings.HasSuffix(text, "->ip_dscp"):
		default:
			t.Fatalf("the model lacks the action %s", a)
		}
	}
}

func (w *walker) through(t *rapid.T, flows []Flow, mark uint32, conntrack ctState) fate {
	packet := *w
	packet.mark, packet.conntrack = mark, conntrack
	packet.walk(t, flows, tableInput, 0)
	return packet.fate
}
