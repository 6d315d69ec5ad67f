package ovs

import (
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/model"
)

func TestAttachmentsAreThoseOfOneDatapath(t *testing.T) {
	got := parseAttachments(`netdev@ovs-netdev: hit:0 missed:0
  br-dpdk:
    vhu1 1/3: (dpdkvhostuser)
system@ovs-system: hit:29 missed:19
  br-tun:
    patch-int 1/none: (patch: peer=patch-tun)
    vxlan-0a5b0002 2/4: (vxlan: egress_pkt_mark=0, key=flow, local_ip=10.91.0.1, remote_ip=10.91.0.2)
`, model.KernelDatapath)
	want := []Attachment{
		{"patch-int", "br-tun", 1, netip.Addr{}, "none"},
		{"vxlan-0a5b0002", "br-tun", 2, netip.MustParseAddr("10.91.0.2"), "4"},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestTraceOfAFlood(t *testing.T) {
	trace := parseTrace(`bridge("br-int")
----------------
94. dl_dst=00:00:00:00:00:00/01:00:00:00:00:00, priority 10, cookie 0x77
    resubmit(,95)
    95. No match.
            drop
    resubmit(,96)
96. priority 0, cookie 0x77
    NORMAL
     -> no learned MAC for destination, flooding

    bridge("br-tun")
    ----------------
        22. dl_vlan=2, priority 1, cookie 0x64
            pop_vlan
            output:2
             -> output to kernel tunnel
            output:3
             -> output to native tunnel
             >> native tunnel routing failed

Datapath actions: ct(commit,zone=2),7,set(tunnel(tun_id=0x65,dst=10.91.0.2,flags(df|key))),4,clone(pop_vlan,9,pop_vlan)
`)
	if len(trace.Hits) != 4 || trace.Hits[1].Refuses() || trace.Hits[2].String() != "table=96,priority=0 actions=NORMAL" {
		t.Errorf("hits: %v", trace.Hits)
	}
	if !slices.Equal(trace.Tunnels, []model.OFPort{2}) || trace.Failure == "" {
		t.Errorf("tunnels: %v, failure: %q", trace.Tunnels, trace.Failure)
	}
	for port, want := range map[string]bool{"7": true, "2": false, "9": false, "": false} {
		if trace.Reaches(Attachment{datapathPort: port}) != want {
			t.Errorf("port %q: want %t", port, want)
		}
	}
}
