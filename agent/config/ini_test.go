package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const refused = "(refused)"

// Each case gives the value of [ovs] probe, whose deprecated names are [ovs] old and [DEFAULT] older.
var dialect = []struct {
	name  string
	files []string
	want  string
}{
	{"absent", []string{"[ovs]\n"}, "fallback"},
	{"empty", []string{"[ovs]\nprobe =\n"}, ""},
	{"colon", []string{"[ovs]\nprobe: a=b"}, "a=b"},
	{"first separator splits", []string{"[ovs]\nprobe=tcp:1:2\n"}, "tcp:1:2"},
	{"spaces around", []string{"[ovs] \t\nprobe\t =  a b \t\n"}, "a b"},
	{"section in any case", []string{"[OVS]\nprobe = a\n"}, "a"},
	{"section in two spellings", []string{"[OVS]\nprobe = a\n[x]\n[ovs]\nprobe = b\n[Ovs]\nother = c\n"}, "b"},
	{"spaces inside brackets count", []string{"[ ovs ]\nprobe = a\n"}, "fallback"},
	{"lower-case default is another section", []string{"[default]\nolder = a\n"}, "fallback"},
	{"name is case-sensitive", []string{"[ovs]\nProbe = a\n"}, "fallback"},
	{"DEFAULT is not inherited", []string{"[DEFAULT]\nprobe = a\n[ovs]\n"}, "fallback"},
	{"double quotes", []string{"[ovs]\nprobe = \" a \"\n"}, " a "},
	{"single quotes", []string{"[ovs]\nprobe = 'a'\n"}, "a"},
	{"only the outer quotes go", []string{"[ovs]\nprobe = \"a\",\"b\"\n"}, `a","b`},
	{"unmatched quotes", []string{"[ovs]\nprobe = \"a'\n"}, `"a'`},
	{"lone quote", []string{"[ovs]\nprobe = \"\n"}, ""},
	{"comments", []string{"# a\n; b\n[ovs]\nprobe = a\n#probe = b\n;probe = c\n"}, "a"},
	{"no inline comments", []string{"[ovs]\nprobe = a # b ; c\n"}, "a # b ; c"},
	{"CRLF", []string{"[ovs]\r\nprobe = a,\r\n  b\r\n"}, "a,\nb"},
	{"CR", []string{"[ovs]\rprobe = a\r"}, "a"},
	{"continuation", []string{"[ovs]\nprobe =\n  a,\n\t# b\nother = c\n"}, "\na,\n# b"},
	{"blank line ends a value", []string{"[ovs]\nprobe = a\n  \n  b\n"}, refused},
	{"comment ends a value", []string{"[ovs]\nprobe = a\n# c\n  b\n"}, refused},
	{"indented option", []string{"[ovs]\n  probe = a\n"}, refused},
	{"no section", []string{"probe = a\n"}, refused},
	{"no separator", []string{"[ovs]\nprobe\n"}, refused},
	{"no name", []string{"[ovs]\n= a\n"}, refused},
	{"comment after a section", []string{"[ovs] # a\n"}, refused},
	{"nameless section", []string{"[]\n"}, refused},
	{"last line wins", []string{"[ovs]\nprobe = a\nprobe = b\n"}, "b"},
	{"last file wins", []string{"[ovs]\nprobe = a\n", "[ovs]\nprobe = b\n", "[ovs]\n"}, "b"},
	{"later file blanks", []string{"[ovs]\nprobe = a\n", "[ovs]\nprobe =\n"}, ""},
	{"deprecated name", []string{"[ovs]\nold = a\n"}, "a"},
	{"deprecated section", []string{"[DEFAULT]\nolder = a\n"}, "a"},
	{"current name wins in one file", []string{"[ovs]\nprobe = a\nold = b\n"}, "a"},
	{"deprecated name wins in a later file", []string{"[ovs]\nprobe = a\n", "[ovs]\nold = b\n"}, "b"},
	{"variable from DEFAULT", []string{"[ovs]\nprobe = $my_ip:1\n", "[DEFAULT]\nmy_ip = a\n"}, "a:1"},
	{"variable from own section first", []string{"[DEFAULT]\nother = a\n[ovs]\nother = b\nprobe = ${other}c\n"}, "bc"},
	{"variable from another section", []string{"[agent]\nother = a\n[ovs]\nprobe = $agent.other\n"}, "a"},
	{"nested variables", []string{"[DEFAULT]\nmy_ip = $other\nother = a$$b\n[ovs]\nother = c\nprobe = $my_ip\n"}, "a$b"},
	{"variable with a default", []string{"[ovs]\nprobe = $state_path/a\n"}, "/var/lib/neutron/a"},
	{"escaped dollars", []string{"[ovs]\nprobe = a$$b\\$c\n"}, "a$b$c"},
	{"dollar without a name", []string{"[ovs]\nprobe = $1 ${ $\n"}, "$1 ${ $"},
	{"percent signs", []string{"[ovs]\nprobe = %(a)s%\n"}, "%(a)s%"},
	{"unknown variable", []string{"[ovs]\nprobe = a$nothing\n"}, refused},
	{"unknown variable elsewhere", []string{"[ovs]\nunread = $nothing\nprobe = a\n"}, "a"},
	{"cycle", []string{"[ovs]\nprobe = $other\nother = $probe\n"}, refused},
}

func write(t testing.TB, texts ...string) (sources []Source) {
	t.Helper()
	dir := t.TempDir()
	for i, text := range texts {
		path := filepath.Join(dir, fmt.Sprintf("%d.conf", i))
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		sources = append(sources, Source{Path: path})
	}
	return sources
}

func load(t testing.TB, texts ...string) *Config {
	t.Helper()
	config, err := Load(write(t, texts...))
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func probe(sources []Source) string {
	config, err := Load(sources)
	if err != nil {
		return refused
	}
	config.defaults[key{"ovs", "probe"}] = "fallback"
	deprecatedNames[key{"ovs", "probe"}] = []key{{"ovs", "old"}, {defaultSection, "older"}}
	r := config.reader()
	if text := r.option("ovs", "probe").text; r.err() == nil {
		return text
	}
	return refused
}

func TestDialect(t *testing.T) {
	for _, c := range dialect {
		if got := probe(write(t, c.files...)); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

const osloProbe = `
import json, sys
from oslo_config import cfg

def probe(paths):
    conf = cfg.ConfigOpts()
    conf.register_opts([cfg.StrOpt("my_ip"), cfg.StrOpt("other"), cfg.StrOpt("state_path", default="/var/lib/neutron")])
    conf.register_opt(cfg.StrOpt("other"), "agent")
    old = [cfg.DeprecatedOpt("old"), cfg.DeprecatedOpt("older", "DEFAULT")]
    conf.register_opts([cfg.StrOpt("other"), cfg.StrOpt("probe", default="fallback", deprecated_opts=old)], "ovs")
    try:
        conf(["--config-file=" + path for path in paths], default_config_dirs=[])
        return conf.ovs.probe
    except Exception:
        return "(refused)"

print(json.dumps({name: probe(paths) for name, paths in json.loads(sys.argv[1]).items()}))
`

func TestOsloConfigAgreesWithTheDialect(t *testing.T) {
	paths, want := map[string][]string{}, map[string]string{}
	for _, c := range dialect {
		want[c.name] = c.want
		for _, source := range write(t, c.files...) {
			paths[c.name] = append(paths[c.name], source.Path)
		}
	}
	request, _ := json.Marshal(paths)
	python := exec.CommandContext(t.Context(), "/usr/bin/python3", "-c", osloProbe, string(request))
	python.Stderr = t.Output()
	answer, err := python.Output()
	if err != nil {
		t.Fatalf("run oslo.config (Debian's python3-oslo.config): %v", err)
	}
	var got map[string]string
	if err := json.Unmarshal(answer, &got); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-Shunt +oslo.config:\n%s", diff)
	}
}

func TestByteOrderMarkIsSkipped(t *testing.T) {
	if got := probe(write(t, "\ufeff[ovs]\nprobe = a\n")); got != "a" {
		t.Errorf("got %q", got)
	}
}

func TestFolderIsReadInOrderOfName(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"10-a.conf", "9-b.conf", "99.ini", "99.conf.bak", ".hidden.conf"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("[ovs]\nprobe = "+name), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	folder, file := Source{dir, true}, write(t, "[ovs]\nprobe = file")[0]
	for want, sources := range map[string][]Source{
		"9-b.conf": {file, folder},
		"file":     {folder, file},
		refused:    {{filepath.Join(dir, "missing"), true}},
	} {
		if got := probe(sources); got != want {
			t.Errorf("%v: got %q, want %q", sources, got, want)
		}
	}
}

func TestFlagBeatsEnvironmentWhichBeatsFile(t *testing.T) {
	config := load(t, "[DEFAULT]\nhost = file\n")
	t.Setenv("OS_DEFAULT__HOST", "environment")
	if host, err := config.Host(); host != "environment" || err != nil {
		t.Errorf("got %q, %v", host, err)
	}
	config.Override("DEFAULT", "host", "flag")
	if host, err := config.Host(); host != "flag" || err != nil {
		t.Errorf("got %q, %v", host, err)
	}
}

func TestDefaultFolderIsReadUnlessOneIsGiven(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	folder := Source{filepath.Join(home, "neutron.conf.d"), true}
	if err := os.Mkdir(folder.Path, 0o700); err != nil {
		t.Fatal(err)
	}
	file, other := Source{Path: "a.ini"}, Source{"b", true}
	if diff := cmp.Diff([]Source{folder, file}, WithDefaults([]Source{file}, "some-agent")); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff([]Source{file, other}, WithDefaults([]Source{file, other}, "some-agent")); diff != "" {
		t.Error(diff)
	}
}

func FuzzSettings(f *testing.F) {
	for _, c := range dialect {
		f.Add(strings.ReplaceAll(c.files[0], "probe", "bridge_mappings"))
	}
	f.Add(fullSwitchFile)
	f.Add("[DEFAULT]\nagent_mode = dvr_snat\ntransport_url = rabbit://u:p@h:1,[::1]/v?ssl=1\nsyslog_log_facility = LOG_USER\n" +
		"external_ingress_mark = 0x2\n[agent]\nextensions = fip_qos\n[shunt]\nlease = 3\n")
	f.Fuzz(func(t *testing.T, text string) {
		options, err := parseINI("f", text)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Fatalf("the error names no file: %v", err)
			}
			return
		}
		config := &Config{files: []layer{options}, defaults: map[key]string{{defaultSection, "host"}: "h"}}
		_, errRouter := config.Router()
		_, errRPC := config.RPC()
		_, errLogging := config.Logging("shunt")
		_, errMonitoring := config.SwitchMonitoring()
		if err := errors.Join(errRouter, errRPC, errLogging, errMonitoring); err != nil && !strings.Contains(err.Error(), "] ") {
			t.Errorf("the error names no option: %v", err)
		}
		config.Redacted()
		if fast, err := config.FastPath(); err == nil && (fast.Lease < minLease || fast.Lease > maxLease) {
			t.Errorf("accepted a lease of %v", fast.Lease)
		}
		if settings, err := config.Switch(); err == nil {
			for _, bridge := range settings.BridgeMappings {
				if strings.ContainsAny(bridge, " \n,/") || bridge == settings.OVS.IntegrationBridge {
					t.Errorf("accepted the bridge %q", bridge)
				}
			}
		}
	})
}

func TestACommentAfterFreeTextIsPointedOut(t *testing.T) {
	config := load(t, "[shunt]\nrun_dir = /run/a  # checked\n")
	if dir, err := config.RunDir(); dir != "/run/a  # checked" || err != nil || !strings.Contains(fmt.Sprint(config.Warnings()), "a line of its own") {
		t.Errorf("got %q, %v, warnings %q", dir, err, config.Warnings())
	}
}
