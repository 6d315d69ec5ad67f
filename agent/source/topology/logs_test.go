package topology

import (
	"strings"
	"testing"
)

func TestMistakesInLogs(t *testing.T) {
	for log, want := range map[string]string{
		"{name: a, event: ALLOW}":                  `logs[0].event: "ALLOW" is not accept, drop or all`,
		"{name: a}, {name: a}":                     "logs[1].name: a is already used",
		"{name: a, port: nobody}":                  "logs[0].port: ",
		"{name: a, security_group: none}":          "logs[0].security_group: ",
		"{name: a, project: 'x y'}":                "logs[0].project: ",
		"{name: a, port: 1e3}":                     "1e3 has no port security",
		"{name: a, port: web, security_group: db}": "web is not in the security group db",
		strings.Repeat("{name: a},", maxLogs+1):    "at most 1024",
	} {
		if _, err := Parse("f", []byte(sample(t)+"logs: ["+log+"]\n")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.50s: got %.200v, want %s", log, err, want)
		}
	}
}
