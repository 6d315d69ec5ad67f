// Package metrics tests what the agents show to a monitoring system.
package metrics

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"shunt/lab/labtest"
)

const rulesDir = "../../packaging/prometheus"

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	labtest.Must(t, err)
	return string(text)
}

func TestPromtoolAcceptsTheAlerts(t *testing.T) {
	for _, args := range []string{"check rules --lint-fatal alerts.yml", "test rules alerts_test.yml"} {
		promtool := exec.Command("promtool", strings.Fields(args)...)
		promtool.Dir = rulesDir
		if output, err := promtool.CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, output)
		}
	}
}

// The rules' tests make up their series, so they would pass with a metric that no agent has.
func TestEveryAlertIsTestedAndRestsOnRealMetrics(t *testing.T) {
	rules, tests := read(t, filepath.Join(rulesDir, "alerts.yml")), read(t, filepath.Join(rulesDir, "alerts_test.yml"))
	manual := read(t, "../../docs/reference/metrics.md")
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(rules, -1)
	if len(alerts) == 0 {
		t.Fatal("found no alerts")
	}
	for _, alert := range alerts {
		if !strings.Contains(tests, "alertname: "+alert[1]+"\n") || !strings.Contains(manual, "`"+alert[1]+"`") {
			t.Errorf("%s must be in alerts_test.yml and in docs/reference/metrics.md", alert[1])
		}
	}
	expectKnownMetrics(t, rules)
}

// expectKnownMetrics relies on the manual's table, which a test in package admin holds equal to the code.
func expectKnownMetrics(t *testing.T, queries string) {
	t.Helper()
	manual := read(t, "../../docs/reference/metrics.md")
	for _, metric := range regexp.MustCompile(`shunt_\w+`).FindAllString(queries, -1) {
		if !strings.Contains(manual, "| `"+strings.TrimSuffix(metric, "_bucket")+"` |") {
			t.Errorf("no agent has the metric %s", metric)
		}
	}
}
