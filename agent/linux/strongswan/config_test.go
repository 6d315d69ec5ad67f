package strongswan

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"shunt/agent/linux/files"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// stockConfig is laid out as the stock agent's, and spells its addresses as a tenant may.
const stockConfig = `# Configuration for 7
config setup

conn %default
        keylife=20m

conn a
    rightsubnet=10.3.0.1/24,10.2.0.0/24
    leftfirewall=yes
    right=2001:DB8:0::7

conn b
    right=192.0.2.1
`

func TestChanges(t *testing.T) {
	d := Daemon{Dir: t.TempDir()}
	for name, text := range map[string]string{configFile: stockConfig, secretsFile: "# Configuration for 7\nx a : PSK 0sYQ==\n\nx b : PSK 0sYg==\n"} {
		if err := files.Replace(d.path(name), text, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	a := model.IPsecConnection{Name: "a", Options: strings.Fields("right=2001:db8::7 rightsubnet=10.2.0.0/24,10.3.0.0/24"), Secret: "x a : PSK 0sYQ=="}
	b := model.IPsecConnection{Name: "b", Options: []string{"right=192.0.2.1"}, Secret: "x b : PSK 0sYg=="}
	expect := func(what, want string, connections ...model.IPsecConnection) {
		t.Helper()
		if got := fmt.Sprint(d.Changes(connections)); got != want {
			t.Errorf("%s: %s, want %s", what, got, want)
		}
	}
	expect("a takeover", "map[]", a, b)
	rekeyed, grown, c := b, b, b
	rekeyed.Secret, grown.Options, c.Name = "x b : PSK 0sYw==", append(slices.Clone(b.Options), "aggressive=yes"), "c"
	expect("a new key", "map[b:alter]", a, rekeyed)
	expect("a new option", "map[b:alter]", a, grown)
	expect("one for another", "map[b:remove c:add]", a, c)

	if !d.Exposed() {
		t.Error("keys that all can read do not count as exposed")
	}
	if err := d.write(netns.Current, []model.IPsecConnection{a}); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(d.path(secretsFile)); err != nil || info.Mode() != 0o600 || d.Exposed() {
		t.Errorf("the file of keys is %v (%v)", info, err)
	}
	expect("its own files", "map[]", a)
	if err := files.Replace(d.path(pendingFile), "a\nb", 0o644); err != nil {
		t.Fatal(err)
	}
	expect("an update that was cut short", "map[a:alter b:remove]", a)
}

func TestStatus(t *testing.T) {
	got := parseStatus(`Routed Connections:
        idle{2}:  ROUTED, TUNNEL, reqid 2
        idle{2}:   10.1.0.0/24 === 10.3.0.0/24
          up{1}:  ROUTED, TUNNEL, reqid 1
Security Associations (2 up, 0 connecting):
          up[1]: ESTABLISHED 5 seconds ago, 192.0.2.1[here]...192.0.2.2[idle{9}: INSTALLED,]
          up{3}:  INSTALLED, TUNNEL, reqid 1, ESP SPIs: c1a2b3c4_i c5d6e7f8_o
       other{5}:  INSTALLED, TUNNEL, reqid 4, ESP SPIs: c1a2b3c5_i c5d6e7f9_o
        gone{4}:  DELETING, TUNNEL, reqid 3
   (unnamed)[7]: CONNECTING, 192.0.2.1[%any]...192.0.2.3[%any]
`)
	if want := "map[idle:{false 2} other:{true } up:{true 1}]"; fmt.Sprint(got.Tunnels) != want {
		t.Errorf("got %v, want %s", got.Tunnels, want)
	}
	for want, changes := range map[string]map[string]model.Action{
		"[] []":                           {"new": model.Add},
		"[[7] up{*}] [idle]":              {"up": model.Remove},
		"[[1] [7] other{*} up{*}] [idle]": {"up": model.Remove, "other": model.Alter},
	} {
		if closed := fmt.Sprint(got.obsolete(changes)); closed != want {
			t.Errorf("for %v: %s, want %s", changes, closed, want)
		}
	}
}

func TestAnotherDaemonsProcessIsNotTaken(t *testing.T) {
	d := Daemon{Dir: t.TempDir()}
	process := d.charon()
	process.Marker = "strongswan.test"
	if err := files.Replace(process.PIDFile, fmt.Sprint(os.Getpid()), 0o644); err != nil {
		t.Fatal(err)
	}
	if pid := d.pid(process); pid != 0 {
		t.Errorf("process %d has the right command line, but not the daemon's /etc", pid)
	}
}
