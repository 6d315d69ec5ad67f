package config

import (
	"fmt"
	"strings"
)

// A key names an option within a section.
type key struct{ section, name string }

const defaultSection = "DEFAULT"

func (k key) String() string { return "[" + k.section + "] " + k.name }

// sectionName folds case as oslo.config does: in every section's name but DEFAULT, and in no option's.
func sectionName(written string) string {
	if written == defaultSection {
		return written
	}
	return strings.ToLower(written)
}

// A value is an option's text before variables are expanded.
type value struct {
	text string
	// origin is "file:line", an environment variable or the command line. It is empty for a default.
	origin string
}

// A layer holds the last value of each option in one file, or a list of all if the option is repeatable.
type layer map[key]value

const (
	// maxFileSize is ten times that of a neutron.conf with every option and its help.
	maxFileSize = 1 << 20
	// maxNameSize bounds what each line costs, since each is stored under its section's and its option's name.
	maxNameSize = 1 << 10
)

var newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// parseINI reads oslo.config's dialect, which no INI library for Go does: comments only at the start of a line, and
// indented lines as continuations. Its errors never quote a line, since any line may hold a password.
func parseINI(name, text string) (layer, error) {
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("%s: the file is over %d MiB, so it is not taken for a configuration", name, maxFileSize>>20)
	}
	if strings.Contains(text, "\x00") {
		return nil, fmt.Errorf("%s: the file holds NUL bytes; save it as UTF-8", name)
	}
	options := layer{}
	var section string
	var open *key // The option that an indented line would continue.
	var continued strings.Builder
	for i, line := range strings.Split(newlines.Replace(strings.TrimPrefix(text, "\ufeff")), "\n") {
		origin := fmt.Sprintf("%s:%d", name, i+1)
		trimmed := strings.TrimSpace(line)
		switch {
		case trimmed == "", line[0] == '#', line[0] == ';':
			open = nil
		case line[0] == ' ', line[0] == '\t':
			if open == nil {
				return nil, fmt.Errorf("%s: an indented line continues a value, but none comes before it; remove the indent", origin)
			}
			continued.WriteString("\n" + trimmed)
			options[*open] = value{continued.String(), options[*open].origin}
		case line[0] == '[':
			inner, closed := strings.CutSuffix(trimmed[1:], "]")
			if !closed || inner == "" {
				return nil, fmt.Errorf("%s: a section's line must be [name] and nothing else", origin)
			}
			section, open = sectionName(inner), nil
		default:
			split := strings.IndexAny(trimmed, "=:")
			if split <= 0 {
				return nil, fmt.Errorf("%s: expected name = value, a [section] or a # comment", origin)
			}
			if section == "" {
				return nil, fmt.Errorf("%s: an option comes before the first [section]", origin)
			}
			open = &key{section, strings.TrimSpace(trimmed[:split])}
			text := unquote(strings.TrimSpace(trimmed[split+1:]))
			if earlier := options[*open].text; earlier != "" && isRepeatable(*open) {
				if text = earlier + "," + text; len(text) > maxNameSize {
					return nil, fmt.Errorf("%s: the values of %s have over %d bytes together", origin, open, maxNameSize)
				}
			}
			options[*open] = value{text, origin}
			continued.Reset()
			continued.WriteString(options[*open].text)
		}
		if len(section) > maxNameSize || open != nil && len(open.name) > maxNameSize {
			return nil, fmt.Errorf("%s: a name is over %d bytes long", origin, maxNameSize)
		}
	}
	return options, nil
}

func unquote(text string) string {
	for _, quote := range []string{`"`, `'`} {
		if strings.HasPrefix(text, quote) && strings.HasSuffix(text, quote) {
			return strings.TrimSuffix(text[1:], quote)
		}
	}
	return text
}
