package test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	module   = "shunt/"
	neutron  = "agent/source/neutron/"
	rpc      = neutron + "rpc"
	topology = "agent/source/topology"
	ruleset  = "agent/linux/iptables/ruleset"
	vswitch  = "agent/ovs/vswitch"
	hybridfw = "agent/l2/ext/hybridfw"
	qos      = "agent/l2/ext/qos"
	fdb      = "agent/l2/ext/fdb"
	punt     = "agent/l2/punt"
)

var (
	// forAll are the packages that any other may import.
	forAll = []string{"agent/model", "agent/set", "agent/backoff"}
	// switchPlan is what an extension of the L2 agent builds on.
	switchPlan = []string{"agent/policy", "flows", vswitch, ruleset, "agent/l2/state", "agent/l2/plan"}
	switchHost = slices.Concat(switchPlan, []string{"agent/ovs", "agent/linux"})
)

// compilers lists what each pure package, with those below it, may import of this module.
var compilers = map[string][]string{
	"agent/model":     nil,
	"agent/set":       nil,
	"agent/policy":    nil,
	ruleset:           nil,
	"flows":           {"agent/policy"},
	"maps":            {"agent/policy", "bpf"},
	vswitch:           {"flows"},
	"agent/l2/state":  {"agent/policy", vswitch},
	"agent/l2/plan":   switchPlan,
	"agent/l2/ext":    append([]string{"agent/haproxy"}, switchPlan...),
	"agent/datagram":  nil,
	"agent/frame":     {"agent/policy"},
	"agent/l3/plan":   {"agent/policy", ruleset},
	"agent/l3/ext":    {"agent/policy", ruleset, "agent/l3/plan", "agent/haproxy"},
	"agent/dhcp/plan": {ruleset, "agent/haproxy"},
	"agent/haproxy":   nil,

	"agent/metering/plan":   {ruleset},
	"agent/metering/ledger": nil,
}

// computing is what a compiler may import of the standard library, each with the packages below it. It takes from net
// the type of a MAC, and from time durations; its caller gives it a logger.
var computing = []string{
	"bytes", "cmp", "crypto/hmac", "crypto/sha1", "crypto/sha256", "encoding", "errors", "fmt", "hash", "iter", "log/slog", "maps", "math", "net/netip",
	"path", "reflect", "regexp", "slices", "strconv", "strings", "time", "unicode", "golang.org/x/crypto/blake2b",
}

// others lists the same for the remaining packages. Sources never touch the host, only the loops know the fast path,
// and no loop knows its source or its extensions.
var others = map[string][]string{
	"agent/backoff": nil,
	"agent/oslo":    nil,
	"agent/config":  nil,
	"agent/admin":   nil,
	"bpf":           nil,

	topology:          nil,
	rpc:               {"agent/oslo"},
	neutron + "cache": {rpc},
	neutron + "l2":    {"agent/oslo", rpc, neutron + "cache", neutron + "fwaas"},
	neutron + "l3":    {"agent/oslo", rpc, neutron + "cache", neutron + "fwaas"},
	neutron + "fwaas": {"agent/oslo", rpc},

	neutron + "dhcp":     {"agent/oslo", rpc, neutron + "cache"},
	neutron + "metadata": {"agent/oslo", rpc},
	neutron + "metering": {"agent/oslo", rpc},

	"agent/linux":    {ruleset},
	"agent/ovs":      {"flows", vswitch, "agent/linux"},
	"loader":         {"agent/policy", "agent/linux", "bpf", "maps"},
	"agent/fastpath": {"agent/admin", "agent/policy", "flows", "maps", vswitch, ruleset, "loader", "agent/ovs", "agent/linux"},

	"agent/fair":      nil,
	"agent/netlog":    {"agent/admin", "agent/fair", "agent/frame"},
	"agent/reconcile": nil,
	"agent/namespace": {"agent/linux", ruleset, "agent/ovs", vswitch},

	punt:                                slices.Concat(switchHost, []string{"agent/admin", "agent/l2/apply"}),
	"agent/l2/ext/dhcp":                 slices.Concat(switchPlan, []string{"agent/datagram", punt}),
	"agent/l2/ext/dns":                  slices.Concat(switchPlan, []string{"agent/datagram", punt}),
	"agent/l2/ext/metadatapath/applier": slices.Concat(switchHost, []string{"agent/admin", "agent/l2/apply", "agent/l2/ext"}),

	"agent/l2/drops":      slices.Concat(switchHost, []string{"agent/l2/apply"}),
	"agent/l2/events":     slices.Concat(switchHost, []string{"agent/admin", "agent/fair", "agent/frame", "agent/netlog", "agent/l2/apply", "agent/l2/drops"}),
	"agent/l2/zones":      {"agent/admin", "agent/linux", "agent/ovs", vswitch},
	"agent/l2/apply":      slices.Concat(switchHost, []string{"agent/l2/zones"}),
	hybridfw + "/applier": slices.Concat(switchHost, []string{"agent/l2/apply", "agent/l2/ext"}),
	qos + "/applier":      slices.Concat(switchHost, []string{"agent/l2/apply", "agent/l2/ext"}),
	fdb + "/applier":      slices.Concat(switchHost, []string{"agent/l2/apply", "agent/l2/ext"}),
	"agent/l2":            {"agent/admin", "agent/fastpath", "loader", "agent/ovs", "agent/l2/state", "agent/l2/plan", "agent/l2/apply", "agent/l2/zones", "agent/l2/drops", "agent/l2/events", "agent/netlog", punt},
	"agent/l3/apply":      {"agent/l3/plan", "agent/metering/plan", "agent/namespace", "agent/linux", ruleset, "agent/ovs"},
	"agent/l3":            {"agent/admin", "agent/netlog", "agent/policy", "agent/fastpath", "maps", "agent/ovs", "agent/reconcile", "agent/l3/plan", "agent/l3/apply"},
	"agent/dhcp/apply":    {"agent/dhcp/plan", "agent/namespace", "agent/linux", ruleset, "agent/ovs"},
	"agent/dhcp":          {"agent/admin", "agent/ovs", "agent/reconcile", "agent/dhcp/plan", "agent/dhcp/apply"},
	"agent/metadata":      {"agent/admin", "agent/linux"},
	"agent/metering":      {"agent/admin", "agent/linux", ruleset, "agent/reconcile", "agent/metering/plan", "agent/metering/ledger", "loader"},

	"agent/process": {"agent/admin", "agent/netlog", "agent/config", "agent/oslo", rpc, topology},
	"agent/diagnose": slices.Concat(switchHost, []string{
		"agent/admin", "agent/process", "agent/oslo", rpc, neutron + "l2", neutron + "l3", topology,
		"agent/l2/ext", hybridfw + "/applier", "agent/l3/plan", "agent/l3/ext", "agent/haproxy", "maps", "loader",
		neutron + "dhcp", "agent/dhcp/plan", "agent/dhcp/apply", "agent/metadata", neutron + "metering", "agent/frame",
	}),

	"agent/policy/policytest": {"agent/policy"},
	"lab":                     {"agent/admin", topology, "agent/linux"},
	"test":                    {"agent/admin", topology, "lab"},
	"test/rpctest":            {"agent/oslo", rpc},
}

func TestPackagesImportOnlyWhatTheyMay(t *testing.T) {
	checked := 0
	err := fs.WalkDir(os.DirFS(".."), ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && file != "." && (entry.Name()[0] == '.' || entry.Name() == "testdata" || file == "cmd"):
			return fs.SkipDir
		case strings.HasSuffix(file, ".go") && !strings.HasSuffix(file, "_test.go"):
			checkImports(t, file)
			checked++
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d files: %v", checked, err)
	}
}

func checkImports(t *testing.T, file string) {
	owner := ruleFor(path.Dir(file))
	if owner == "" {
		t.Errorf("%s: add its package to compilers or to others", file)
		return
	}
	allowed, pure := compilers[owner]
	allowed = slices.Concat(allowed, others[owner], forAll, []string{owner})
	syntax, err := parser.ParseFile(token.NewFileSet(), path.Join("..", file), nil, parser.ImportsOnly)
	if err != nil {
		t.Fatal(err)
	}
	for _, spec := range syntax.Imports {
		imported, _ := strconv.Unquote(spec.Path.Value)
		if ours, ok := strings.CutPrefix(imported, module); ok {
			if !slices.Contains(allowed, ruleFor(ours)) {
				t.Errorf("%s imports %s; %s may import only %v", file, ours, owner, allowed)
			}
		} else if pure && !computes(imported) {
			t.Errorf("%s imports %s; a compiler may import only what does no I/O", file, imported)
		}
	}
}

func computes(imported string) bool {
	return imported == "net" || slices.ContainsFunc(computing, func(p string) bool { return imported == p || strings.HasPrefix(imported, p+"/") })
}

// ruleFor returns the key of compilers or of others that covers a folder, or "".
func ruleFor(folder string) string {
	for ; folder != "."; folder = path.Dir(folder) {
		_, pure := compilers[folder]
		if _, other := others[folder]; pure || other {
			return folder
		}
	}
	return ""
}
