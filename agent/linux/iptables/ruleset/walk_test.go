package ruleset

import (
	"net/netip"
	"testing"

	"shunt/agent/model"
)

func TestADropNamesTheRuleThatLedToIt(t *testing.T) {
	rules, err := Parse("*t\n:IN ACCEPT\n:group -\n:dropped -\n-A IN -i qr-1 -j group\n-A group -p tcp -j dropped\n-A dropped -j DROP\nCOMMIT\n")
	if err != nil {
		t.Fatal(err)
	}
	decision, err := rules.Walk("t", "IN", &Packet{In: "qr-1", Protocol: model.TCP})
	if want := "-A group -p tcp -j dropped, and then -A dropped -j DROP"; err != nil || decision.String() != want {
		t.Errorf("got %q, %v; want %q", decision, err, want)
	}
}

func TestWalk(t *testing.T) {
	for _, test := range []struct{ rules, want string }{
		{"-A IN -p udp -j DROP", " 10.0.0.2:1003"},
		{"-A IN ! -i qr-+ -j DROP\n-A IN -s 10.0.0.0/24 -j REJECT", "REJECT 10.0.0.2:1003"},
		{"-A IN -j sub\n-A sub -j RETURN\n-A sub -j DROP\n-A IN -j ACCEPT", "ACCEPT 10.0.0.2:1003"},
		{`-A IN -m comment --comment "not \" -j ACCEPT" -j DROP`, "DROP 10.0.0.2:1003"},
		{"-A IN -m limit --limit 1/s -j LOG\n-A IN -p udp -m multiport --dports 1,2 -j DROP", " 10.0.0.2:1003"},
		{"-A IN -p tcp -m tcp --dport 1000:1009 -j DNAT --to-destination 10.2.0.5:2000-2009/1000", "DNAT 10.2.0.5:2003"},
		{
			"-A IN -j MARK --set-xmark 0x10001/0xffffffff\n-A IN -j CONNMARK --save-mark --nfmask 0xffff0000 --ctmask 0xffff0000" +
				"\n-A IN -m connmark --mark 0x10000 -m mark --mark 0x1/0xffff -j DROP", "DROP 10.0.0.2:1003",
		},
		{"-A IN -m limit --limit 1/s -j DROP", "error"},
		{"-A IN -j NFQUEUE --queue-num 1", "error"},
		{"-A IN -g sub", "error"},
	} {
		rules, err := Parse("*t\n:IN ACCEPT\n:sub -\n" + test.rules + "\nCOMMIT\n")
		if err != nil {
			t.Fatal(err)
		}
		p := Packet{In: "qr-1", Protocol: model.TCP, Source: netip.MustParseAddrPort("10.0.0.1:9"), Destination: netip.MustParseAddrPort("10.0.0.2:1003")}
		decision, err := rules.Walk("t", "IN", &p)
		got := decision.Target + " " + p.Destination.String()
		if err != nil {
			got = "error"
		}
		if got != test.want {
			t.Errorf("%s: got %q, %v; want %q", test.rules, got, err, test.want)
		}
	}
}
