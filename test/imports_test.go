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
	module = "shunt/"
	// forAll is the package that any other may import.
	forAll = "agent/backoff"
	// ruleset is the part of agent/linux that does no I/O.
	ruleset  = "agent/linux/iptables/ruleset"
	hybridfw = "agent/l2/ext/hybridfw"
	vswitch  = "agent/ovs/vswitch"
)

var (
	compilers  = []string{"agent/policy", hybridfw, vswitch, "flows", "maps", "agent/l3/plan", "agent/l3/ext", ruleset}
	appliers   = []string{hybridfw + "/applier", "loader", "agent/ovs", "agent/linux"}
	switchPlan = []string{"agent/model", "agent/set", "agent/policy", "flows", vswitch, ruleset, "agent/l2/state", "agent/l2/plan"}
	reconciler = slices.Concat([]string{"agent/model", "agent/admin", "agent/fastpath"}, compilers, appliers)
)

const (
	neutron = "agent/source/neutron/"
	rpc     = neutron + "rpc"
)

// mayImport lists the packages of this module that each package, with those below it, may import. Sources never
// touch the host, compilers stay pure, and the reconcile loops do not know which source drives them.
var mayImport = map[string][]string{
	forAll:                  nil,
	"agent/model":           nil,
	"agent/oslo":            nil,
	"bpf":                   nil,
	"agent/config":          {"agent/model"},
	"agent/admin":           {"agent/model"},
	"agent/source/topology": {"agent/model"},
	"agent/policy":          {"agent/model"},
	"flows":                 {"agent/model", "agent/policy"},
	"agent/linux":           {"agent/model", ruleset},
	ruleset:                 {"agent/model"},
	"maps":                  {"agent/model", "bpf"},
	"loader":                {"agent/model", "agent/linux", "bpf", "maps"},
	"agent/ovs":             {"agent/model", "flows", vswitch, "agent/linux"},
	"agent/fastpath":        slices.Concat([]string{"agent/model", "agent/admin", "maps", vswitch}, appliers),
	"agent/l2":              slices.Concat(reconciler, switchPlan),
	"agent/process":         {"agent/model", "agent/admin", "agent/config", "agent/oslo", rpc, "agent/source/topology"},
	"agent/diagnose":        slices.Concat(reconciler, []string{"agent/config", "agent/process", "agent/oslo", rpc, neutron + "l2", neutron + "l3", "agent/source/topology"}),
	"lab":                   {"agent/model", "agent/admin", "agent/source/topology", "agent/linux", "loader"},
	"test":                  {"agent/model", "agent/admin", "agent/source/topology", "lab"},

	"agent/set":                nil,
	vswitch:                    {"agent/model", "flows"},
	"agent/l2/state":           switchPlan,
	"agent/l2/plan":            switchPlan,
	"agent/l2/ext":             switchPlan,
	hybridfw:                   switchPlan,
	hybridfw + "/applier":      slices.Concat(switchPlan, appliers, []string{"agent/l2", hybridfw}),
	"agent/l2/ext/qos/applier": slices.Concat(switchPlan, appliers, []string{"agent/l2", "agent/l2/ext"}),

	"agent/l3":       {"agent/model", "agent/admin", "agent/fastpath", "agent/ovs", "agent/l3/plan", "agent/l3/apply", "maps"},
	"agent/l3/plan":  {"agent/model", ruleset},
	"agent/l3/ext":   {"agent/model", "agent/l3/plan", ruleset},
	"agent/l3/apply": {"agent/model", "agent/l3/plan", "agent/linux", "agent/ovs", vswitch},

	rpc:               {"agent/model", "agent/oslo"},
	neutron + "cache": {"agent/model", rpc},
	neutron + "l2":    {"agent/model", "agent/oslo", rpc, neutron + "cache"},
	neutron + "l3":    {"agent/model", "agent/oslo", rpc, neutron + "cache"},
	"test/rpctest":    {"agent/model", "agent/oslo", rpc},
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
		t.Errorf("%s: add its package to mayImport", file)
		return
	}
	syntax, err := parser.ParseFile(token.NewFileSet(), path.Join("..", file), nil, parser.ImportsOnly)
	if err != nil {
		t.Fatal(err)
	}
	for _, spec := range syntax.Imports {
		imported, _ := strconv.Unquote(spec.Path.Value)
		if ours, ok := strings.CutPrefix(imported, module); ok {
			if rule := ruleFor(ours); rule != owner && rule != forAll && !slices.Contains(mayImport[owner], rule) {
				t.Errorf("%s imports %s; %s may import only %v", file, ours, owner, mayImport[owner])
			}
		} else if domain, _, _ := strings.Cut(imported, "/"); owner == "agent/model" && strings.Contains(domain, ".") {
			t.Errorf("%s imports %s; the model may import only the standard library", file, imported)
		}
	}
}

// ruleFor returns the key of mayImport that covers a folder, or "".
func ruleFor(folder string) string {
	for ; folder != "."; folder = path.Dir(folder) {
		if _, ok := mayImport[folder]; ok {
			return folder
		}
	}
	return ""
}
