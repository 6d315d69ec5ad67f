package config

import (
	"errors"
	"regexp"
	"strings"
)

// A reference is $name, ${name}, $section.name or the escape $$. Any other dollar sign is text.
var reference = regexp.MustCompile(`\$(\$|[_A-Za-z][._A-Za-z0-9]*|\{[_A-Za-z][._A-Za-z0-9]*\})`)

// maxReferences ends a cycle, and bounds what nested references can multiply a value into.
const maxReferences = 256

// The errors do not say which reference failed: it may be the tail of a password.
var (
	errUnsetReference = errors.New("refers to an option that is not set; write $$ for a dollar sign")
	errReferenceCycle = errors.New("refers to itself, or to too many other options")
)

// expand replaces the references in a value from section.
func (c *Config) expand(text, section string) (string, error) {
	e := expansion{config: c}
	return e.expand(text, section), e.err
}

type expansion struct {
	config     *Config
	references int
	err        error
}

func (e *expansion) expand(text, section string) string {
	return reference.ReplaceAllStringFunc(strings.ReplaceAll(text, `\$`, "$$"), func(match string) string {
		if match == "$$" {
			return "$"
		}
		if e.references++; e.references > maxReferences {
			e.err = errReferenceCycle
			return ""
		}
		name := strings.Trim(match, "${}")
		candidates := []key{{section, name}, {defaultSection, name}}
		if section, name, qualified := strings.Cut(name, "."); qualified {
			candidates = []key{{sectionName(section), name}}
		}
		for _, candidate := range candidates {
			if found, ok := e.config.lookup(candidate); ok {
				return e.expand(found.text, candidate.section)
			}
			if text, ok := e.config.referableDefault(candidate); ok {
				return text
			}
		}
		e.err = errUnsetReference
		return ""
	})
}

// referableDefault returns the defaults that other options refer to in practice.
func (c *Config) referableDefault(option key) (string, bool) {
	switch option {
	case key{defaultSection, "host"}:
		return c.hostname, true
	case key{defaultSection, "state_path"}:
		return "/var/lib/neutron", true
	}
	return "", false
}
