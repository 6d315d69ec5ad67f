//go:build e2e

package packaging

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"testing"

	"shunt/lab/labtest"
)

var (
	relativeLink = regexp.MustCompile(`\]\(([^)#:]+)[)#]`)
	// sourceCode is not installed.
	sourceCode = regexp.MustCompile(`^(agent|bpf|cmd|flows|lab|loader|maps|scripts|test)(/|$)`)
)

// expectManual checks that the installed pages are there, with all that they link to.
func expectManual(t *testing.T, folder string) {
	t.Helper()
	manual := os.DirFS(folder)
	wanted := []string{"README.md", "CHANGELOG.md", "docs", "packaging/prometheus/alerts.yml", "packaging/grafana/shunt.json"}
	labtest.Must(t, fs.WalkDir(manual, ".", func(page string, _ fs.DirEntry, err error) error {
		if err == nil && path.Ext(page) == ".md" {
			for _, link := range relativeLink.FindAllStringSubmatch(readFile(t, path.Join(folder, page)), -1) {
				wanted = append(wanted, path.Join(path.Dir(page), link[1]))
			}
		}
		return err
	}))
	for _, name := range wanted {
		if _, err := fs.Stat(manual, name); err != nil && !sourceCode.MatchString(name) {
			t.Errorf("%s lacks %s", folder, name)
		}
	}
}
