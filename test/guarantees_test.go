package test

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

// citation matches the name of a test, or of one of its steps.
var citation = regexp.MustCompile("`((?:Test|Fuzz)\\w+)`|(\"[^\"]+\")")

func TestGuaranteesCiteTestsThatExist(t *testing.T) {
	root, tests := os.DirFS(".."), strings.Builder{}
	err := fs.WalkDir(root, ".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(file, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(root, file)
		tests.Write(source)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	page, err := fs.ReadFile(root, "docs/internals/guarantees.md")
	if err != nil {
		t.Fatal(err)
	}
	_, tables, _ := strings.Cut(string(page), "\n## ")
	cited := citation.FindAllStringSubmatch(tables, -1)
	if len(cited) == 0 {
		t.Fatal("the page cites no test")
	}
	for _, match := range cited {
		wanted := match[2]
		if wanted == "" {
			wanted = "\nfunc " + match[1] + "("
		}
		if !strings.Contains(tests.String(), wanted) {
			t.Errorf("there is no test or step %s", match[0])
		}
	}
}
