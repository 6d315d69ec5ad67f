package config

import (
	"net/url"
	"slices"
	"strings"
)

// queryOptions returns the options after the question mark of a section's transport_url. They belong to
// [oslo_messaging_rabbit], and win over every other source. Errors quote nothing, since a mistyped password may have
// ended up there.
func (r *reader) queryOptions(section string) layer {
	transport := r.option(section, "transport_url")
	_, query, _ := strings.Cut(transport.line(), "?")
	if strings.Contains(query, "@") {
		transport.fail("has an @ after a ?; in a user name or password, write ? as %%3F")
		return nil
	}
	values, err := url.ParseQuery(query)
	if err != nil {
		transport.fail("the options after the question mark are malformed")
		return nil
	}
	options := layer{}
	for written, texts := range values {
		k, known := rabbitOption(written)
		if !known {
			transport.fail("an option after the question mark is not one of [%s]", rabbit)
		} else if text := strings.Join(texts, ","); text != "" {
			// Variables have been expanded already.
			options[k] = value{literal(text), transport.origin + ", in transport_url"}
		}
	}
	return options
}

// rabbitOption finds an option by any of its names.
func rabbitOption(written string) (key, bool) {
	k := key{rabbit, written}
	for current, names := range deprecatedNames {
		if slices.Contains(names, k) {
			return current, true
		}
	}
	_, known := definitions[k]
	return k, known
}
