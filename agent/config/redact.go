package config

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// plainName keeps out what only looks like a name, such as the start of a password that was broken over two lines.
var plainName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// Redacted lists the options that are set, each with its origin, in the order in which they take effect.
//
// The files are shared with services whose secrets Shunt cannot know by name. So a value is shown only if Shunt itself
// reads the option, and then as it was written, before references are expanded. Comments are left out.
func (c *Config) Redacted() string {
	known := map[key]bool{}
	for k, d := range definitions {
		for _, name := range append([]key{k}, deprecatedNames[k]...) {
			known[name] = d.kind != secret && d.support != noEffect
		}
	}
	shown := func(k key, v value) bool { return known[k] && !strings.Contains(v.text, "\n") }
	environment := layer{}
	for k := range definitions {
		if v, _ := c.lookup(k); strings.HasPrefix(v.origin, "environment") {
			environment[k] = v
		}
	}
	layers := slices.Concat([]layer{c.commandLine, environment}, c.files)
	var text strings.Builder
	for _, options := range slices.Backward(layers) {
		for _, k := range slices.SortedFunc(maps.Keys(options), func(a, b key) int { return cmp.Compare(a.String(), b.String()) }) {
			switch v := options[k]; {
			case shown(k, v):
				fmt.Fprintf(&text, "%s: %s = %s\n", v.origin, k, v.text)
			case plainName.MatchString(k.name):
				fmt.Fprintf(&text, "%s: %s = %s\n", v.origin, k, redacted)
			default:
				fmt.Fprintf(&text, "%s: %s\n", v.origin, redacted)
			}
		}
	}
	return text.String()
}
