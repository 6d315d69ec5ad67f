package plan

import (
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
)

const (
	ownIPv4    = "99 02:00:00:00:00:02 10.0.0.5 web *\n"
	ownIPv6    = "99 7 fd00::5 web 00:01\n"
	serverDUID = "duid 00:02\n"
)

func dualStack(t *testing.T) *Server {
	s := newSite()
	s.addIPv6(model.RAStateful)
	s.option(model.IPv4, "client-id", "ff:0:1")
	return &s.compile(t).Servers[0]
}

func TestWhichLeasesAreReleased(t *testing.T) {
	server := dualStack(t)
	for line, want := range map[string]bool{
		ownIPv4: false, ownIPv6: false,
		"99 02:00:00:00:00:09 10.0.0.5 * *\n":        true,  // The address has passed to another port.
		"99 02:00:00:00:00:02 10.0.0.6 * *\n":        true,  // The port has given it up.
		"99 7 fd00::6 * 00:01\n":                     true,  // So for IPv6.
		"99 20- 10.0.0.5 * ff:00:01\n":               false, // The port's client has an identifier, and no MAC.
		"99 02:00:00:00:00:09 192.0.2.5 * *\n":       false, // The operator's own file has a range.
		"99 02:00:00:00:00:09 10.0.0.5 * 01:02:00:0": false, // dnsmasq is still writing.
	} {
		if got := len(server.Stale(ParseLeases(line))) > 0; got != want {
			t.Errorf("%q: stale is %v", line, got)
		}
	}
}

func TestAnIPv6LeaseDoesNotPassToTheNextPort(t *testing.T) {
	server := dualStack(t)
	hosts := server.Files[HostsFile]
	if got := server.Reassigned(hosts); got != nil {
		t.Errorf("%v are taken for reassigned", got)
	}
	reassigned := server.Reassigned(strings.ReplaceAll(hosts, "00:02,", "00:09,"))
	leases := ParseLeases(ownIPv4 + serverDUID + ownIPv6)
	if len(reassigned) != 1 || reassigned[0] != addr("fd00::5") {
		t.Errorf("the reassigned addresses are %v", reassigned)
	}
	if got := server.InitialLeases(leases, reassigned); strings.Contains(got, "fd00::5") {
		t.Errorf("a restart keeps the lease:\n%s", got)
	}
}

func TestARestartKeepsTheLeases(t *testing.T) {
	got := dualStack(t).InitialLeases(ParseLeases(serverDUID+ownIPv6+"99 7 fd00::6 * 00:01\n"), nil)
	if want := "0 02:00:00:00:00:02 10.0.0.5 * *\n" + serverDUID + ownIPv6; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

// A lease has a name and an identifier that a guest has chosen, and its fields become a program's arguments.
func FuzzLeases(f *testing.F) {
	f.Add(ownIPv4+serverDUID+ownIPv6, "02:00:00:00:00:09,tag:dhcpv6,id:\"a,[fd00::5]\",web,[fd00::5],set:port-vm\n")
	f.Add("1 2 fd00::5%x 4 5\nduid\n\x00", ",\n[]")
	f.Fuzz(func(t *testing.T, leases, hosts string) {
		server := dualStack(t)
		initial := ParseLeases(server.InitialLeases(ParseLeases(leases), server.Reassigned(hosts)))
		if stale := server.Stale(initial); len(stale) > 0 || !strings.Contains(fmt.Sprint(initial.All), "02:00:00:00:00:02 10.0.0.5") {
			t.Errorf("dnsmasq would start with %v, of which %v are stale", initial.All, stale)
		}
	})
}
