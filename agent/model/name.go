package model

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"unicode/utf16"
)

// Name is what a tenant calls a port, a network, a group or a router. It may be empty, need not be unique, and may hold
// any text, so nothing is planned from it. Printed with fmt, slog or encoding/json, it moves no cursor and breaks no line.
type Name string

// String returns the name as it is if it is one plain word, and otherwise in quotes, with Go's escapes.
func (n Name) String() string {
	if strings.ContainsFunc(string(n), func(r rune) bool { return !strconv.IsPrint(r) || strings.ContainsRune(" \"\\\ufffd", r) }) {
		return strconv.Quote(string(n))
	}
	return string(n)
}

// MarshalJSON also escapes what JSON need not, such as the C1 controls and the marks that reverse a line's direction.
func (n Name) MarshalJSON() ([]byte, error) {
	text := []byte{'"'}
	for _, r := range string(n) {
		if strconv.IsPrint(r) && r != '"' && r != '\\' {
			text = append(text, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			text = fmt.Appendf(text, `\u%04x`, unit)
		}
	}
	return append(text, '"'), nil
}

// shortName is how many characters of a name fit into a table's column.
const shortName = 40

// Short is String for a table, in which one long name would widen every row.
func (n Name) Short() string {
	if runes := []rune(string(n)); len(runes) > shortName {
		n = Name(runes[:shortName-1]) + "…"
	}
	return n.String()
}

// Attr returns the name for a log record, which leaves out an empty one.
func (n Name) Attr() slog.Attr {
	if n == "" {
		return slog.Attr{}
	}
	return slog.Any("name", n)
}

// Is reports whether text is the name, as it was given or as String prints it.
func (n Name) Is(text string) bool { return n != "" && (text == string(n) || text == n.String()) }

// Label returns an object's id, and its name if it has one. The id comes first, because only that can be trusted.
func Label[ID ~string](id ID, name Name) string {
	if name == "" {
		return string(id)
	}
	return fmt.Sprintf("%s (%s)", id, name)
}

// Names has the names of what the L2 agent knows, and is never changed in place. They are kept apart from the objects,
// so that a new name changes no plan. What a topology file describes has none: its names are the ids.
type Names struct {
	Ports    map[PortID]Name
	Networks map[NetworkID]Name
	// Groups has the address groups too.
	Groups map[GroupID]Name
}

// Port returns a port's Label.
func (n Names) Port(id PortID) string { return Label(id, n.Ports[id]) }

// Network returns a network's Label.
func (n Names) Network(id NetworkID) string { return Label(id, n.Networks[id]) }

// Group returns a group's Label.
func (n Names) Group(id GroupID) string { return Label(id, n.Groups[id]) }
