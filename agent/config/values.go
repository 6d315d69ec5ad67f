package config

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Value is an option as it is in force.
type Value struct {
	// Section is in lower case.
	Section, Name string
	// Value is nil, a string, a bool, an int, a float64, a []string or a map[string]string. Secrets are masked in it.
	Value any
	// Origin is empty for a default.
	Origin string
	// NoEffect says that only the stock agents act on the option.
	NoEffect bool
}

// Values returns every option of any agent, sorted. It fails for one that is not of its type, as oslo.config does.
// Whether the values make sense together is for the agents to say.
func (c *Config) Values() ([]Value, error) {
	r := c.reader()
	r.query = r.queryOptions(defaultSection)
	var values []Value
	for _, group := range catalog {
		for _, d := range group.options {
			from := r
			if d.support == noEffect {
				// What does not stop an agent does not stop this.
				from = &reader{config: c, query: r.query}
			}
			o := from.option(group.section, d.name)
			values = append(values, Value{strings.ToLower(group.section), d.name, o.shown(d), o.origin, d.support == noEffect})
		}
	}
	slices.SortFunc(values, func(a, b Value) int {
		return cmp.Or(cmp.Compare(a.Section, b.Section), cmp.Compare(a.Name, b.Name))
	})
	return values, r.err()
}

const mask = "****"

const hostAndPort = `(?:\[[^\]]*\]|[\w.-]*)(?::\d*)?`

var (
	// urlPassword reaches to the last @ of a host, since a password may hold one.
	urlPassword = regexp.MustCompile(`(^|,)([^:,@]*):[^,]*@`)
	// plainURL has credentials for every host or for none. In any other, there is no telling where a password ends.
	plainURL = regexp.MustCompile(`^([a-z+]+://)(` + commaSeparated(`[^:,@/?#]*:[^,/?#]*@`+hostAndPort) + `|` +
		commaSeparated(hostAndPort) + `)([/?][^@#]*)?$`)
	// strayOption is a line that was indented by mistake, and so became part of the value before it.
	strayOption = regexp.MustCompile(`\n.*(=|@|password|secret)`)
)

func commaSeparated(item string) string { return item + `(?:,` + item + `)*,?` }

// shown converts the option to its type, and masks what could be a secret.
func (o option) shown(d definition) any {
	if !o.isSet() && o.text == "" && d.fallback == none {
		return nil
	}
	if url := plainURL.FindStringSubmatch(o.text); url != nil && d.name == "transport_url" && !strings.Contains(o.text, "\n") {
		return url[1] + urlPassword.ReplaceAllString(url[2], "$1$2:"+mask+"@") + url[3]
	}
	hidden := o.text != "" && (d.kind == secret || o.borrowsSecret || strayOption.MatchString(o.text))
	if hidden {
		o.text = mask
	}
	switch d.kind {
	case boolean:
		return o.boolean()
	case integer, number, port:
		return o.shownNumber(d.kind)
	case address:
		o.address()
	case list:
		return append([]string{}, o.list()...)
	case dict:
		return o.dict()
	}
	return o.text
}

func (o option) shownNumber(k kind) any {
	switch {
	case strings.TrimSpace(o.text) == "":
		return nil
	case k == port:
		return o.integer(0, math.MaxUint16)
	case k == integer:
		if whole, err := strconv.Atoi(strings.TrimSpace(o.text)); err == nil {
			return whole
		}
	}
	// The agents take fractions of a second where oslo.config wants whole ones.
	number, err := strconv.ParseFloat(strings.TrimSpace(o.text), 64)
	if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
		o.reject(o.text, "a number")
		return nil
	}
	return number
}
