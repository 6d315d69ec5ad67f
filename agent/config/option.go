package config

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A reader collects the errors of one group of settings, so that an operator sees them all at once.
type reader struct {
	config *Config
	// query holds the options in transport_url, where they count.
	query layer
	errs  []error
}

func (c *Config) reader() *reader { return &reader{config: c} }

func (r *reader) err() error { return errors.Join(r.errs...) }

// An option is one setting. Its methods convert it; after an error they return a value that is not used.
type option struct {
	reader *reader
	key    key
	value
	// borrowsSecret keeps the text out of errors and listings.
	borrowsSecret bool
}

// option looks up a setting of the catalog.
func (r *reader) option(section, name string) option {
	o := option{reader: r, key: key{section, name}}
	fallback, defined := r.config.fallback(o.key)
	if !defined {
		panic(o.key.String() + " is not in the catalog")
	}
	var set bool
	if o.value, set = r.query[o.key]; !set {
		o.value, set = r.config.lookup(o.key)
	}
	// oslo.config reads an empty number as none, which templates rely on.
	if kind := definitions[o.key].kind; o.text == "" && (kind == integer || kind == number || kind == port) {
		o.text = fallback
	}
	if !set {
		o.text = fallback
		r.warnOfWrongCase(o.key)
	}
	e := expansion{config: r.config}
	if o.text = e.expand(o.text, section); e.err != nil {
		o.fail("%v", e.err)
		o.text = fallback
	}
	o.borrowsSecret = e.borrowsSecret
	// Any other kind refuses such a value.
	if kind := definitions[o.key].kind; (kind == text || kind == list) && hasComment(o.text) {
		o.warn("what looks like a comment is part of the value; a comment needs a line of its own")
	}
	return o
}

// part returns the option with a piece of its value in place of the whole.
func (o option) part(text string) option {
	o.text = text
	return o
}

// warnOfWrongCase points out a spelling that the stock agents ignore without a word.
func (r *reader) warnOfWrongCase(wanted key) {
	for _, file := range r.config.files {
		for written, value := range file {
			if strings.EqualFold(written.section, wanted.section) && strings.EqualFold(written.name, wanted.name) {
				option{reader: r, key: written, value: value}.warn("is ignored, because case counts; write %s", wanted)
			}
		}
	}
}

func (o option) isSet() bool { return o.origin != "" }

func (o option) describe(format string, args ...any) string {
	text := o.key.String() + ": " + fmt.Sprintf(format, args...)
	if o.isSet() {
		return o.origin + ": " + text
	}
	return text
}

// maxErrors keeps a long list of bad entries from costing a line each. It bounds the warnings too.
const maxErrors = 1000

func (o option) fail(format string, args ...any) {
	if len(o.reader.errs) == maxErrors {
		return
	}
	text := o.describe(format, args...)
	if !slices.ContainsFunc(o.reader.errs, func(err error) bool { return err.Error() == text }) {
		o.reader.errs = append(o.reader.errs, errors.New(text))
	}
}

func (o option) warn(format string, args ...any) {
	config := o.reader.config
	if len(config.warnings) == maxErrors {
		return
	}
	if text := o.describe(format, args...); !slices.Contains(config.warnings, text) {
		config.warnings = append(config.warnings, text)
	}
}

// reject reports that text, which is the value or a part of it, is not what it should be.
func (o option) reject(text, want string) {
	if o.borrowsSecret {
		o.fail("refers to a secret, and is not %s", want)
		return
	}
	// The continuation may be another option that was indented by mistake, so it is not shown.
	if first, _, continued := strings.Cut(text, "\n"); continued {
		o.fail("%q is continued by an indented line, but must be %s", first, want)
		return
	}
	if hasComment(text) {
		want += "; a comment needs a line of its own"
	}
	o.fail("%q is not %s", text, want)
}

func hasComment(value string) bool {
	return strings.Contains(value, " #") || strings.Contains(value, " ;")
}

// line returns text that must fit on one line. It never shows the text, so it suits secrets too.
func (o option) line() string {
	if strings.Contains(o.text, "\n") {
		o.fail("is continued by an indented line, but must be one line")
		return ""
	}
	return o.text
}

// path returns a file's path, which must not be empty.
func (o option) path() string {
	if o.text == "" {
		o.fail("must not be empty")
	}
	return filepath.Clean(o.line())
}

func (o option) boolean() bool {
	switch strings.ToLower(o.text) {
	case "true", "1", "on", "yes":
		return true
	case "false", "0", "off", "no":
	default:
		o.reject(o.text, "true or false")
	}
	return false
}

func (o option) integer(lowest, highest int) int {
	number, err := strconv.Atoi(strings.TrimSpace(o.text))
	if err != nil || number < lowest || number > highest {
		o.reject(o.text, fmt.Sprintf("a whole number from %d to %d", lowest, highest))
		return lowest
	}
	return number
}

func (o option) port() uint16 { return uint16(o.integer(1, 65535)) }

// forever stands for no upper limit on a time.
const forever = 365 * 24 * time.Hour

func (o option) seconds(shortest, longest time.Duration) time.Duration {
	number, err := strconv.ParseFloat(strings.TrimSpace(o.text), 64)
	if inRange := number >= shortest.Seconds() && number <= longest.Seconds(); err != nil || !inRange {
		o.reject(o.text, fmt.Sprintf("a number of seconds from %g to %.0f", shortest.Seconds(), longest.Seconds()))
		return shortest
	}
	return time.Duration(number * float64(time.Second)).Round(time.Microsecond)
}

func (o option) choice(choices ...string) string {
	if !slices.Contains(choices, o.text) {
		o.reject(o.text, "one of: "+strings.Join(choices, ", "))
	}
	return o.text
}

func (o option) list() []string {
	text := strings.TrimRight(strings.TrimSpace(o.text), ",")
	if text == "" {
		return nil
	}
	items := strings.Split(text, ",")
	for i := range items {
		items[i] = strings.TrimSpace(items[i])
	}
	return items
}

// entries is list without the empty ones.
func (o option) entries() []string {
	return slices.DeleteFunc(o.list(), func(entry string) bool { return entry == "" })
}

func (o option) dict() map[string]string {
	pairs := map[string]string{}
	for _, entry := range o.entries() {
		name, text, ok := strings.Cut(entry, ":")
		name = strings.TrimSpace(name)
		if _, repeated := pairs[name]; !ok || name == "" || repeated {
			o.reject(entry, "KEY:VALUE with a key of its own")
		}
		pairs[name] = strings.TrimSpace(text)
	}
	return pairs
}

// address returns the zero address for an empty value.
func (o option) address() netip.Addr {
	addr, err := netip.ParseAddr(o.text)
	if o.text != "" && err != nil {
		o.reject(o.text, "an IP address")
	}
	return addr
}

// The name of a bridge or a port must mean nothing special in a flow, in a path or on a command line.
var validDevice = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)

const wantDevice = "a device name of letters, digits, '_', '.' and '-'"

func (o option) device() string {
	if !validDevice.MatchString(o.text) {
		o.reject(o.text, wantDevice)
	}
	return o.text
}

// unsupported refuses a switch that is on, because the agent would otherwise treat traffic other than it was told to.
func (o option) unsupported(feature string) {
	if o.boolean() {
		o.fail("Shunt does not implement %s; turn it off, or keep the stock agent on this node", feature)
	}
}
