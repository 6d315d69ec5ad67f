// Command suites prints the arguments with which "go test" runs one of the project's test suites:
//
//	go test $(go run ./test/suites NAME)
//
// A test is in a suite by its package and by its file's build constraint. Go builds more than a suite's own tests under
// its tags, so the arguments name those that the tags add.
package main

import (
	"fmt"
	"go/build/constraint"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
)

// suite is a set of tests. Those without a build constraint need none: "go test ./..." runs them.
type suite struct {
	// tags are what it is built with.
	tags string
	has  func(test) bool
}

var suites = map[string]suite{
	"traffic":     {"e2e", func(t test) bool { return t.addedBy("e2e") && t.pkg != "test/neutron" }},
	"neutron":     {"e2e", func(t test) bool { return t.addedBy("e2e") && t.pkg == "test/neutron" }},
	"guest":       {"e2e,guest", func(t test) bool { return t.addedBy("guest", "e2e") && t.pkg != "test/neutron" }},
	"guest-brief": {"e2e,guest,brief", func(t test) bool { return t.addedBy("guest", "e2e", "brief") && t.pkg != "test/neutron" }},
	// These start on this machine, which runs the server, and boot their own guest.
	"guest-neutron": {"e2e,guest", func(t test) bool { return t.addedBy("guest", "e2e") && t.pkg == "test/neutron" }},
	"releases":      {"e2e,stock", func(t test) bool { return t.addedBy("stock", "e2e") }},
	"fwaas":         {"e2e,stock,fwaas", func(t test) bool { return t.addedBy("fwaas", "e2e", "stock") }},
	"stock":         {"e2e,stock,soak", func(t test) bool { return t.addedBy("stock", "e2e", "soak") }},
	"lab":           {"e2e,soak", func(t test) bool { return t.addedBy("soak", "e2e") && t.pkg != "bpf" }},
	"guards":        {"e2e,soak", func(t test) bool { return t.addedBy("soak", "e2e") && t.pkg == "bpf" }},
	"chaos":         {"e2e,soak,chaos", func(t test) bool { return t.addedBy("chaos", "e2e", "soak") }},
	"guest-long": {"e2e,guest,soak", func(t test) bool {
		repeated := t.pkg == "test/traffic" && t.builds("e2e") && t.builds("e2e", "guest", "soak")
		return repeated || t.addedBy("guest", "e2e", "soak") && t.addedBy("soak", "e2e", "guest")
	}},
}

// test is a Test or Fuzz function.
type test struct {
	// pkg is the folder of its file, from the module's root.
	pkg, name string
	// constraint is nil for a file without one.
	constraint constraint.Expr
}

func (t test) builds(tags ...string) bool {
	return t.constraint == nil || t.constraint.Eval(func(tag string) bool { return slices.Contains(tags, tag) })
}

// addedBy reports whether the test is built with the other tags only if tag is set too.
func (t test) addedBy(tag string, others ...string) bool {
	return !t.builds(others...) && t.builds(append(others, tag)...)
}

var testFunction = regexp.MustCompile(`(?m)^func ((?:Test|Fuzz)\w*)\(\w+ \*testing\.[TF]\)`)

func findTests(root fs.FS) (tests []test, err error) {
	err = fs.WalkDir(root, ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(file, "_test.go") {
			if err == nil && entry.IsDir() && file != "." && (entry.Name()[0] == '.' || entry.Name() == "testdata") {
				return fs.SkipDir
			}
			return err
		}
		source, err := fs.ReadFile(root, file)
		if err != nil {
			return err
		}
		t := test{pkg: path.Dir(file)}
		if first, _, _ := strings.Cut(string(source), "\n"); constraint.IsGoBuild(first) {
			if t.constraint, err = constraint.Parse(first); err != nil {
				return fmt.Errorf("%s: %w", file, err)
			}
		}
		for _, match := range testFunction.FindAllSubmatch(source, -1) {
			t.name = string(match[1])
			tests = append(tests, t)
		}
		return nil
	})
	return tests, err
}

func arguments(root fs.FS, name string) ([]string, error) {
	s, known := suites[name]
	if !known {
		return nil, fmt.Errorf("there is no suite %q; choose one of %v", name, slices.Sorted(maps.Keys(suites)))
	}
	tests, err := findTests(root)
	if err != nil {
		return nil, err
	}
	var names, packages []string
	for _, t := range tests {
		if s.has(t) {
			names, packages = append(names, t.name), append(packages, "./"+t.pkg)
		}
	}
	if names == nil {
		return nil, fmt.Errorf("suite %s has no test; run this in the module's root", name)
	}
	slices.Sort(packages)
	return append([]string{"-tags=" + s.tags, "-run=^(" + strings.Join(names, "|") + ")$"}, slices.Compact(packages)...), nil
}

func main() {
	args, err := arguments(os.DirFS("."), strings.Join(os.Args[1:], " "))
	if err != nil {
		fmt.Fprintln(os.Stderr, "suites:", err)
		os.Exit(2)
	}
	fmt.Println(strings.Join(args, " "))
}
