package netlog

import (
	"encoding/hex"
	"strings"
	"testing"

	"shunt/agent/frame"
	"shunt/agent/model"
)

// printedByOSKen has frames, and what the os-ken of OpenStack 2025.1 makes of them.
var printedByOSKen = []struct{ frame, text string }{
	{
		"fa163e000002fa163e00000108004500003c1c4640004006b1e60a0000010a000002a1b21388c5a3f2d100000000a002faf014310000020405820402080a0012d6870000000001030307",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=2048,src='fa:16:3e:00:00:01'), ipv4(csum=45542,dst='10.0.0.2',flags=2,header_length=5,identification=7238,offset=0,option=None,proto=6,src='10.0.0.1',tos=0,total_length=60,ttl=64,version=4), tcp(ack=0,bits=2,csum=5169,dst_port=5000,offset=10,option=[TCPOptionMaximumSegmentSize(kind=2,length=4,max_seg_size=1410), TCPOptionSACKPermitted(kind=4,length=2), TCPOptionTimestamps(kind=8,length=10,ts_ecr=0,ts_val=1234567), TCPOptionNoOperation(kind=1,length=1), TCPOptionWindowScale(kind=3,length=3,shift_cnt=7)],seq=3315856081,src_port=41394,urgent=0,window_size=64240)",
	},
	{
		"fa163e000002fa163e00000108004510002800004000400600000a0000010a0000021388a1b2000000010000000250140000abcd0000",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=2048,src='fa:16:3e:00:00:01'), ipv4(csum=0,dst='10.0.0.2',flags=2,header_length=5,identification=0,offset=0,option=None,proto=6,src='10.0.0.1',tos=16,total_length=40,ttl=64,version=4), tcp(ack=2,bits=20,csum=43981,dst_port=41394,offset=5,option=None,seq=1,src_port=5000,urgent=0,window_size=0)",
	},
	{
		"fa163e000002fa163e00000186dd6b81234500081140fd000000000000000000000000000001fd000000000000000000000000000002a1b2003500081234",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=34525,src='fa:16:3e:00:00:01'), ipv6(dst='fd00::2',ext_hdrs=[],flow_label=74565,hop_limit=64,nxt=17,payload_length=8,src='fd00::1',traffic_class=184,version=6), udp(csum=4660,dst_port=53,src_port=41394,total_length=8)",
	},
	{
		"fa163e000002fa163e0000018100600708004500001c00010000400100000a0000010a0000020800f7fa00040001",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=33024,src='fa:16:3e:00:00:01'), vlan(cfi=0,ethertype=2048,pcp=3,vid=7), ipv4(csum=0,dst='10.0.0.2',flags=0,header_length=5,identification=1,offset=0,option=None,proto=1,src='10.0.0.1',tos=0,total_length=28,ttl=64,version=4), icmp(code=0,csum=63482,data=echo(data=None,id=4,seq=1),type=8)",
	},
	{
		"fa163e000002fa163e00000186dd6000000000102c40fd000000000000000000000000000001fd0000000000000000000000000000023a000001000000098000123400040001",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=34525,src='fa:16:3e:00:00:01'), ipv6(dst='fd00::2',ext_hdrs=[fragment(id_=9,more=1,nxt=58,offset=0)],flow_label=0,hop_limit=64,nxt=44,payload_length=16,src='fd00::1',traffic_class=0,version=6), icmpv6(code=0,csum=4660,data=echo(data=None,id=4,seq=1),type_=128)",
	},
	{
		"fffffffffffffa163e00000108060001080006040001fa163e0000010a0000010000000000000a000002",
		"ethernet(dst='ff:ff:ff:ff:ff:ff',ethertype=2054,src='fa:16:3e:00:00:01'), arp(dst_ip='10.0.0.2',dst_mac='00:00:00:00:00:00',hlen=6,hwtype=1,opcode=1,plen=4,proto=2048,src_ip='10.0.0.1',src_mac='fa:16:3e:00:00:01')",
	},
	{
		"fa163e000002fa163e00000108004500002000010000408400000a0000010a000002a1b213880000000500000006",
		"ethernet(dst='fa:16:3e:00:00:02',ethertype=2048,src='fa:16:3e:00:00:01'), ipv4(csum=0,dst='10.0.0.2',flags=0,header_length=5,identification=1,offset=0,option=None,proto=132,src='10.0.0.1',tos=0,total_length=32,ttl=64,version=4), sctp(chunks=[],csum=6,dst_port=5000,src_port=41394,vtag=5)",
	},
	{
		"0180c200000efa163e00000188b5",
		"ethernet(dst='01:80:c2:00:00:0e',ethertype=34997,src='fa:16:3e:00:00:01')",
	},
}

func TestPacketsAreSpeltAsByTheStockAgent(t *testing.T) {
	for _, want := range printedByOSKen {
		bytes, err := hex.DecodeString(want.frame)
		if got := describe(frame.Parse(bytes)).String(); err != nil || got != want.text {
			t.Errorf("got  %s (%v)\nwant %s", got, err, want.text)
		}
	}
}

func TestAProjectBreaksNoLine(t *testing.T) {
	got := SecurityGroupMessage(false, []model.Log{{ID: "a", Project: "x\naction=ACCEPT"}, {ID: "b"}}, "p", frame.Headers{})
	if want := `action=DROP project_id="x\naction=ACCEPT" log_resource_ids=['a', 'b'] vm_port=p pkt=`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzRecord(f *testing.F) {
	for _, seed := range printedByOSKen {
		bytes, _ := hex.DecodeString(seed.frame)
		for length := range bytes {
			f.Add(bytes[:length+1])
		}
	}
	f.Fuzz(func(t *testing.T, bytes []byte) {
		const reported, longest = 160, 1500
		text := describe(frame.Parse(bytes[:min(len(bytes), reported)])).String()
		if len(text) > longest || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Errorf("%x is recorded as %q", bytes, text)
		}
	})
}
