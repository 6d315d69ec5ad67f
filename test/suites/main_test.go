package main

import (
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
)

var root = os.DirFS("../..")

func TestNoTestIsLeftOutOfAllSuites(t *testing.T) {
	tests, err := findTests(root)
	if err != nil || !slices.ContainsFunc(tests, func(found test) bool { return found.name == t.Name() }) {
		t.Fatalf("found %d tests, without this one: %v", len(tests), err)
	}
	for _, found := range tests {
		runs := found.builds()
		for name, s := range suites {
			if !s.has(found) {
				continue
			}
			runs = true
			if !found.builds(strings.Split(s.tags, ",")...) {
				t.Errorf("%s of %s is in suite %s, whose tags do not build it", found.name, found.pkg, name)
			}
		}
		if !runs {
			t.Errorf("%s of %s, with the constraint %q, is in no suite", found.name, found.pkg, found.constraint)
		}
	}
}

func TestMakeRunsEverySuite(t *testing.T) {
	makefile, err := fs.ReadFile(root, "Makefile")
	if err != nil {
		t.Fatal(err)
	}
	for name := range suites {
		if _, err := arguments(root, name); err != nil {
			t.Error(err)
		}
		if !strings.Contains(string(makefile), "$(call suite,"+name+")") {
			t.Errorf("no target runs suite %s", name)
		}
	}
}
