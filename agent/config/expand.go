package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// A reference is $name, ${name}, $section.name or the escape $$. Any other dollar sign is text.
var reference = regexp.MustCompile(`\$(\$|[_A-Za-z][._A-Za-z0-9]*|\{[_A-Za-z][._A-Za-z0-9]*\})`)

const (
	// maxReferences ends a cycle.
	maxReferences = 256
	// maxValueSize bounds a value together with all that it refers to, in bytes.
	maxValueSize = 64 << 10
)

// The errors do not say which reference failed: it may be the tail of a password.
var (
	errUnsetReference = errors.New("refers to an option that is not set; write $$ for a dollar sign")
	errReferenceCycle = errors.New("refers to itself, or to too many other options")
	errValueTooLong   = fmt.Errorf("is over %d KiB long, with the options that it refers to", maxValueSize>>10)
)

// literal returns a value that expands to text.
func literal(text string) string { return strings.ReplaceAll(text, "$", "$$") }

// An expansion replaces the references in one value.
type expansion struct {
	config           *Config
	references, size int
	// borrowsSecret says that a reference led to a secret, or to another service's option that is named like one.
	borrowsSecret bool
	err           error
}

var secretName = regexp.MustCompile(`password|secret|token|transport_url|^connection`)

func (e *expansion) expand(text, section string) string {
	if e.size += len(text); e.size > maxValueSize {
		e.err = cmp.Or(e.err, errValueTooLong)
		return ""
	}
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
				e.borrowsSecret = e.borrowsSecret || secretName.MatchString(candidate.name)
				return e.expand(found.text, candidate.section)
			}
			if text, ok := e.config.fallback(candidate); ok {
				return e.expand(text, candidate.section)
			}
		}
		e.err = errUnsetReference
		return ""
	})
}
