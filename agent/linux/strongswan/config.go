package strongswan

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/files"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/set"
)

// The files, below the daemon's folder.
const (
	configFile   = "etc/ipsec.conf"
	secretsFile  = "etc/ipsec.secrets"
	settingsFile = "etc/strongswan.conf"
	defaultsDir  = "etc/strongswan.d"
	runDir       = "var/run"
	// pendingFile names the connections whose change the daemon may not have acted on. It outlives a crash of the caller.
	pendingFile = runDir + "/pending"
)

// configPreamble has a peer that does not answer called until it does. Otherwise the kernel would not ask again for minutes.
const configPreamble = `config setup

conn %default
    keylife=20m
    rekeymargin=3m
    keyingtries=%forever
    authby=psk
    mobike=no
`

// settings give up on a silent peer about as late as by default, but find one that is back within 15 s, and not 76 s.
// After a negotiation has failed, traffic begins the next within 10 s, and not minutes.
const settings = `charon {
    retransmit_limit = 15
    retransmit_tries = 11
    load_modular = yes
    plugins {
        kernel-netlink {
            xfrm_acq_expires = 10
        }
        include strongswan.d/charon/*.conf
    }
}
include strongswan.d/*.conf
`

// Config returns the text of ipsec.conf.
func Config(connections []model.IPsecConnection) string {
	var text strings.Builder
	text.WriteString(configPreamble)
	for _, c := range connections {
		fmt.Fprintf(&text, "\nconn %s\n    %s\n", c.Name, strings.Join(c.Options, "\n    "))
	}
	return text.String()
}

func (d Daemon) path(name string) string { return filepath.Join(d.Dir, name) }

// read takes a file that cannot be read for an empty one, which differs from any that is wanted.
func (d Daemon) read(name string) string {
	text, _ := os.ReadFile(d.path(name))
	return string(text)
}

func (d Daemon) write(ns *netns.Namespace, connections []model.IPsecConnection) error {
	var secrets strings.Builder
	for _, c := range connections {
		secrets.WriteString(string(c.Secret) + "\n")
	}
	if err := files.Replace(d.path(configFile), Config(connections), 0o644); err != nil {
		return err
	}
	return asRoot(ns, func() error { return files.Replace(d.path(secretsFile), secrets.String(), 0o600) })
}

// copyDefaults keeps the copy from other users, since a plugin's settings may hold a password.
func (d Daemon) copyDefaults(ns *netns.Namespace) error {
	return asRoot(ns, func() error {
		if err := os.Mkdir(d.path(defaultsDir), 0o700); err != nil {
			return err
		}
		return os.CopyFS(d.path(defaultsDir), os.DirFS(d.Defaults))
	})
}

// asRoot gives root the files that f makes, on a thread that ends with it. Once charon runs, it may have given up the right
// to read another user's.
func asRoot(ns *netns.Namespace, f func() error) error {
	return ns.Do(func() error {
		if err := unix.Setfsuid(0); err != nil {
			return err
		}
		return f()
	})
}

func (d Daemon) notePending(names []string) error {
	return files.Replace(d.path(pendingFile), strings.Join(names, "\n"), 0o644)
}

// A section has the options of one connection.
type section map[string]string

// parseConfig reads the connections of ipsec.conf, whichever agent has written it.
func parseConfig(text string) map[string]section {
	sections, current := map[string]section{}, section{}
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		if name, begins := strings.CutPrefix(line, "conn "); begins {
			current = section{}
			sections[name] = current
		} else if key, value, isOption := strings.Cut(line, "="); isOption && key != "leftfirewall" {
			current[key] = canonical(value)
		}
	}
	delete(sections, "%default")
	return sections
}

// canonical gives addresses one spelling, and a list of subnets one order.
func canonical(value string) string {
	items := strings.Split(value, ",")
	for i, item := range items {
		if prefix, err := netip.ParsePrefix(item); err == nil {
			items[i] = prefix.Masked().String()
		} else if address, err := netip.ParseAddr(item); err == nil {
			items[i] = address.String()
		}
	}
	slices.Sort(items)
	return strings.Join(items, ",")
}

// Changes says what Update would do to each connection that the daemon's files do not hold as it is wanted.
func (d Daemon) Changes(connections []model.IPsecConnection) map[string]model.Action {
	have, want := parseConfig(d.read(configFile)), parseConfig(Config(connections))
	secrets, pending := strings.Split(d.read(secretsFile), "\n"), strings.Fields(d.read(pendingFile))
	changes := map[string]model.Action{}
	for _, name := range slices.Concat(set.Sorted(have), pending) {
		changes[name] = model.Remove
	}
	for _, c := range connections {
		switch {
		case have[c.Name] == nil:
			changes[c.Name] = model.Add
		case slices.Contains(pending, c.Name) || !maps.Equal(have[c.Name], want[c.Name]) || !slices.Contains(secrets, string(c.Secret)):
			changes[c.Name] = model.Alter
		default:
			delete(changes, c.Name)
		}
	}
	return changes
}

// HasKeys reports whether the daemon has its file of keys.
func (d Daemon) HasKeys() bool {
	_, err := os.Stat(d.path(secretsFile))
	return err == nil
}

// Exposed reports whether others than its owner can read the file of keys.
func (d Daemon) Exposed() bool {
	info, err := os.Stat(d.path(secretsFile))
	return err == nil && info.Mode().Perm()&0o077 != 0
}
