package topology

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// These bound what aliases can multiply a small file into.
const (
	maxValues     = 400_000
	maxScalarSize = 256
	maxMergeDepth = 32
)

// A decoder fills the file's types from YAML nodes, guided by their yaml tags.
//
// The library's own decoder will not do: it gives no line for a bad address, keeps none for the checks that follow,
// and reads "vlan: 010" as 8. Here the Go type decides what a scalar means, so a port may be called "no" or "1e3".
type decoder struct {
	report *report
	values int
}

func (d *decoder) decode(node *yaml.Node, into reflect.Value, at path) {
	d.report.lines[at] = node.Line
	if d.exhausted(at) {
		return
	}
	node = resolve(node)
	if into.Kind() == reflect.Pointer {
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	_, isText := into.Addr().Interface().(encoding.TextUnmarshaler)
	switch {
	case into.Kind() == reflect.Slice:
		d.decodeList(node, into, at)
	case isNull(node):
		// Reading "remote_group:" as no restriction would open a rule to everyone.
		d.report.add(at, "has no value; give one or remove it")
	case into.Kind() == reflect.Struct && !isText:
		d.decodeMapping(node, into, at, map[string]bool{}, nil)
	case node.Kind != yaml.ScalarNode:
		d.report.add(at, "must be a single value")
	case len(node.Value) > maxScalarSize:
		d.report.add(at, "is over %d bytes long", maxScalarSize)
	default:
		if err := decodeScalar(node.Value, into); err != nil {
			d.report.add(at, "%v", err)
		}
	}
}

func (d *decoder) exhausted(at path) bool {
	if d.values++; d.values == maxValues {
		d.report.add(at, "the file expands to more than %d values", maxValues)
	}
	return d.stopped()
}

func (d *decoder) stopped() bool { return d.values >= maxValues || d.report.full() }

func (d *decoder) decodeList(node *yaml.Node, into reflect.Value, at path) {
	if isNull(node) {
		return
	}
	if node.Kind != yaml.SequenceNode {
		d.report.add(at, `must be a list: write [a, b], or start each entry with "- "`)
		return
	}
	into.Grow(len(node.Content))
	for i, item := range node.Content {
		if d.stopped() {
			return
		}
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		d.decode(item, into.Index(i), at.index(i))
	}
}

// decodeMapping sets the fields that are not yet in done. Merging lists the mappings whose "<<" led here.
func (d *decoder) decodeMapping(node *yaml.Node, into reflect.Value, at path, done map[string]bool, merging []*yaml.Node) {
	keys := keysOf(into.Type())
	switch {
	case d.exhausted(at):
		return
	case node.Kind != yaml.MappingNode:
		d.report.add(at, "must be a mapping with keys from: %s", strings.Join(keys, ", "))
		return
	case slices.Contains(merging, node):
		d.report.add(at, "is merged into itself")
		return
	case len(merging) > maxMergeDepth:
		d.report.add(at, "has merges more than %d deep", maxMergeDepth)
		return
	}
	var merged []*yaml.Node
	written := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		if d.stopped() {
			return
		}
		key, value := pair[0], pair[1]
		field := slices.Index(keys, key.Value)
		switch first, repeated := written[key.Value]; {
		case repeated:
			d.report.addOnLine(key.Line, at, "key %.64q is already given on line %d", key.Value, first)
		case key.Tag == "!!merge" && resolve(value).Kind == yaml.SequenceNode:
			merged = resolve(value).Content
		case key.Tag == "!!merge":
			merged = []*yaml.Node{value}
		case field < 0:
			d.report.addOnLine(key.Line, at, "unknown key %.64q; the keys here are: %s", key.Value, strings.Join(keys, ", "))
		case !done[key.Value]:
			done[key.Value] = true
			d.decode(value, into.Field(field), at.key(key.Value))
		}
		written[key.Value] = key.Line
	}
	for _, other := range merged {
		d.decodeMapping(resolve(other), into, at, done, append(merging, node))
	}
}

func decodeScalar(text string, into reflect.Value) (err error) {
	switch target := into.Addr().Interface().(type) {
	case *netip.Addr:
		// Marshal writes an address that is not set as "".
		if text != "" {
			*target, err = parseAddr(text)
		}
		return err
	case *netip.Prefix:
		*target, err = parsePrefix(text)
		return err
	case encoding.TextUnmarshaler:
		return target.UnmarshalText([]byte(text))
	case *bool:
		*target, err = parseBool(text)
		return err
	}
	if into.Kind() == reflect.String {
		if text == "" {
			return errors.New("is empty; give a value or remove it")
		}
		into.SetString(text)
		return nil
	}
	limit := uint64(math.MaxInt32)
	if into.CanUint() {
		limit = 1<<min(into.Type().Bits(), 32) - 1
	}
	number, err := strconv.ParseUint(text, 10, 64)
	if err != nil || number > limit {
		return fmt.Errorf("%q is not a decimal number from 0 to %d", text, limit)
	}
	into.Set(reflect.ValueOf(number).Convert(into.Type()))
	return nil
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", text)
}

// keysOf returns the YAML key of each field of a struct.
func keysOf(structure reflect.Type) []string {
	keys := make([]string, structure.NumField())
	for i := range keys {
		keys[i], _, _ = strings.Cut(structure.Field(i).Tag.Get("yaml"), ",")
	}
	return keys
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }
