//go:build e2e && soak && chaos

package neutron

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/flows"
	"shunt/lab/labtest"
)

// state is what the agents have made of a node, as lines under the name of each part. Numbers that depend on the order
// of events (local VLANs, OpenFlow ports, ifindexes, slots) are replaced by what they stand for. One that stands for
// nothing stays, and so makes a difference.
type state map[string][]string

func (s *soak) states() map[*node]state {
	states := map[*node]state{}
	for _, n := range s.all {
		r := &stateReader{site: s.site, node: n, state: state{}}
		r.readSwitch()
		r.readNamespaces()
		r.readFastPath()
		r.readStatus()
		states[n] = r.state
	}
	return states
}

func (s *soak) expectSameStates(soaked, fresh map[*node]state) {
	for _, part := range []string{"flows", "ports", "namespaces", "devices", "hooks", "switch maps", "router maps", "status"} {
		if len(fresh[s.gateway][part]) == 0 {
			s.Errorf("the gateway's %s were not read", part)
		}
		var lines int
		for _, n := range s.all {
			lines += len(fresh[n][part])
			if diff := cmp.Diff(fresh[n][part], soaked[n][part]); diff != "" {
				s.Errorf("the %s of %s differ (-fresh +soaked):\n%s", part, n.Name, diff)
			}
		}
		s.Logf("compared %d lines of %s", lines, part)
	}
}

// startAfresh starts new agents on nodes that have nothing of the old ones' work.
func (s *soak) startAfresh() {
	for _, n := range s.all {
		programs := slices.Collect(maps.Keys(n.running))
		for _, p := range programs {
			s.stop(n, p)
		}
		s.strip(n)
		for _, p := range programs {
			s.start(n, p)
		}
	}
}

// strip leaves only the VMs' ports. They keep their tags until the flows are gone.
func (s *soak) strip(n *node) {
	labtest.Value(n.Run(s.Context(), "sh", "-ec", `"$0" fastpath detach
		rm -r `+model.DefaultPinPath+`
		ovs-vsctl del-br br-tun -- del-port phy-br-ex
		for port in $(ovs-vsctl list-ports br-int | grep -v ^tap); do ovs-vsctl del-port $port; done
		ip -all netns delete`, labtest.Binary(s)))(s)
	s.patiently(n.RestartVSwitchd)
	labtest.Value(n.Run(s.Context(), "sh", "-ec",
		`for port in $(ovs-vsctl list-ports br-int); do ovs-vsctl clear Port $port tag vlan_mode other_config; done`))(s)
}

type stateReader struct {
	site
	node  *node
	state state
}

func (r *stateReader) output(argv ...string) string {
	r.Helper()
	return labtest.Value(r.node.Run(r.Context(), argv...))(r)
}

func (r *stateReader) addSorted(part string, lines []string) {
	r.state[part] = append(r.state[part], slices.Sorted(slices.Values(lines))...)
}

// table returns the given columns of an OVSDB table, by each row's name.
func (r *stateReader) table(name, columns string) map[string][]string {
	text := r.output("ovs-vsctl", "--format=csv", "--data=bare", "--no-headings", "--columns=name,"+columns, "list", name)
	rows := map[string][]string{}
	for _, row := range labtest.Value(csv.NewReader(strings.NewReader(text)).ReadAll())(r) {
		rows[row[0]] = row[1:]
	}
	return rows
}

// names says what numbers stand for.
type names map[uint64]string

// substitute replaces the number that is the pattern's second group, of three, after masking it.
func (n names) substitute(pattern *regexp.Regexp, mask uint64, text string) string {
	return pattern.ReplaceAllStringFunc(text, func(match string) string {
		groups := pattern.FindStringSubmatch(match)
		number, err := strconv.ParseUint(groups[2], 0, 64)
		if name := n[number&mask]; err == nil && name != "" {
			return groups[1] + "<" + name + ">" + groups[3]
		}
		return match
	})
}

func numberBetween(before, after string) *regexp.Regexp {
	return regexp.MustCompile(`(` + before + `)(0x[0-9a-f]+|\d+)(` + after + `)`)
}

const wholeNumber, vlanBits = ^uint64(0), 0xfff

var (
	portNumbers = []*regexp.Regexp{
		numberBetween(`\b(?:in_port=|output:|reg[58]=)`, ``), numberBetween(`:`, `->(?:reg|NXM_NX_REG)[58]\b`),
	}
	vlanNumbers = []*regexp.Regexp{
		numberBetween(`\b(?:dl_vlan|ct_zone|reg6|cookie|tag)=`, ``),
		numberBetween(`:`, `->(?:reg6|NXM_NX_REG6|vlan_vid|vlan_tci|NXM_OF_VLAN_TCI)`),
	}
	flowCookie      = regexp.MustCompile(`^cookie=(0x[0-9a-f]+), `)
	recordedNetwork = regexp.MustCompile(`net_uuid=(\S+)`)
)

func (r *stateReader) readSwitch() {
	interfaces := r.table("Interface", "ofport,type,options,external_ids,mtu_request,error")
	ports := r.table("Port", "tag,vlan_mode,other_config")
	vlans := names{}
	for _, port := range ports {
		tag, _ := strconv.ParseUint(port[0], 10, 16) // A port without one has no network either.
		if tag == uint64(model.DeadVLAN) {
			port[2] = "" // What a dead port once recorded has no effect.
		} else if network := recordedNetwork.FindStringSubmatch(port[2]); network != nil {
			vlans[tag] = network[1]
		}
	}
	nameVLANs := func(text string) string {
		for _, pattern := range vlanNumbers {
			text = vlans.substitute(pattern, vlanBits, text)
		}
		return text
	}
	// Two networks in one VLAN would otherwise show only if the wrong one had named it.
	r.addSorted("ports", slices.Collect(maps.Values(vlans)))

	for bridge := range strings.FieldsSeq(r.output("ovs-vsctl", "list-br")) {
		ofports := names{}
		for name := range strings.FieldsSeq(r.output("ovs-vsctl", "list-ports", bridge)) {
			if ofport, err := strconv.ParseUint(interfaces[name][0], 10, 16); err == nil {
				ofports[ofport] = name
			}
			r.addSorted("ports", []string{nameVLANs(fmt.Sprintf("%s %s tag=%s %q %q",
				bridge, name, ports[name][0], ports[name][1:], interfaces[name][1:]))})
		}
		var lines []string
		for line := range strings.Lines(r.output("ovs-ofctl", "-O", "OpenFlow14", "--no-names", "--no-stats", "dump-flows", bridge)) {
			line = strings.TrimSpace(line)
			if cookie := flowCookie.FindStringSubmatch(line); cookie != nil {
				if flows.Cookie(labtest.Value(strconv.ParseUint(cookie[1], 0, 64))(r)).Learned() {
					continue
				}
				line = line[len(cookie[0]):]
			}
			for _, pattern := range portNumbers {
				line = ofports.substitute(pattern, wholeNumber, line)
			}
			lines = append(lines, bridge+" "+nameVLANs(line))
		}
		r.addSorted("flows", lines)
	}
}

// readNamespaces keeps the order of each chain's rules.
func (r *stateReader) readNamespaces() {
	const describe = `ip -o link | cut -d' ' -f2- | sort
		ip -o address | cut -d' ' -f2- | sort
		for family in -4 -6; do ip $family route show table all | sort; ip $family rule; done
		for program in iptables ip6tables; do
			for table in raw mangle filter nat; do $program -t $table -S | sort -s -k1,2 | sed "s/^/$program $table /"; done
		done`
	for name := range strings.FieldsSeq(r.output("sh", "-c", "mkdir -p /run/netns; ls /run/netns")) {
		for line := range strings.Lines(r.output("ip", "netns", "exec", name, "sh", "-ec", describe)) {
			r.state["namespaces"] = append(r.state["namespaces"], name+" "+strings.TrimSpace(line))
		}
	}
}

var (
	// The only map that is keyed by a bare number is that of devices.
	ifindexes = numberBetween(`^|"ifindex":|"key":`, ``)
	slots     = numberBetween(`"slot":`, ``)
)

func (r *stateReader) readFastPath() {
	devices := names{}
	for _, link := range labtest.Value(r.node.Netlink.LinkList())(r) {
		devices[uint64(link.Attrs().Index)] = link.Attrs().Name
	}
	r.addSorted("devices", slices.Collect(maps.Values(devices)))
	var hooks []string
	for pin := range strings.FieldsSeq(r.output("ls", model.DefaultPinPath+"/links")) {
		hooks = append(hooks, devices.substitute(ifindexes, wholeNumber, pin))
	}
	r.addSorted("hooks", hooks)

	for part, compiled := range map[string][]string{
		"switch maps": {"devices", "segments", "peers", "macs", "dvr_macs"},
		"router maps": {"router_ports", "routes", "floating_ips"},
	} {
		var lines []string
		for _, name := range compiled {
			var entries []struct{ Formatted json.RawMessage }
			r.Must(json.Unmarshal([]byte(r.output("bpftool", "--json", "map", "dump", "pinned", model.DefaultPinPath+"/"+name)), &entries))
			for _, entry := range entries {
				if entry.Formatted == nil {
					r.Fatalf("bpftool does not name the fields of %s", name)
				}
				lines = append(lines, name+" "+devices.substitute(ifindexes, wholeNumber, string(entry.Formatted)))
			}
		}
		r.addSorted(part, nameSlots(lines))
	}
}

// nameSlots names each slot after the entries that have it.
func nameSlots(entries []string) []string {
	sums, named := map[uint64]uint32{}, names{}
	for _, entry := range entries {
		if groups := slots.FindStringSubmatch(entry); groups != nil {
			slot, _ := strconv.ParseUint(groups[2], 0, 32) // The pattern matches only numbers.
			sums[slot] += crc32.ChecksumIEEE([]byte(slots.ReplaceAllString(entry, "")))
			named[slot] = fmt.Sprintf("%08x", sums[slot])
		}
	}
	for i, entry := range entries {
		entries[i] = named.substitute(slots, wholeNumber, entry)
	}
	return entries
}

func (r *stateReader) readStatus() {
	status := labtest.Value(r.node.SwitchStatus(r.Context()))(r)
	lines := []string{fmt.Sprintf("fast path: %t %q %q", status.FastPath.Enabled, status.FastPath.Reason, status.FastPath.Limits)}
	for _, port := range status.Ports {
		port.LocalVLAN, port.Hits, port.Misses = 0, 0, 0
		lines = append(lines, fmt.Sprintf("port %+v", port))
	}
	if r.node.running[shuntL3] != nil {
		for _, router := range labtest.Value(r.node.RoutingStatus(r.Context()))(r).Routers {
			router.Hits, router.Misses = 0, 0
			lines = append(lines, fmt.Sprintf("router %+v", router))
		}
	}
	r.addSorted("status", lines)
}
