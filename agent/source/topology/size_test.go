package topology

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"
)

func TestOversizeTopologiesAreRefusedUnread(t *testing.T) {
	const many = "may hold more than 524288 keys, values and comments"
	for _, c := range []struct{ start, item, want string }{
		{"{", "a,", many},
		{"[", "a: b,", many},
		{"[&a a,", "*a:b,", many},
		{"[", "&a a,", many},
		{"", "- a\n", many},
		{"", "a: b\n", many},
		{"", "?\n", many},
		{"", "#\n\n", many},
		{"", "---\n", many},
		{"\xff\xfe{\x00", "a\x00,\x00", many},
		{"\n", "%TAG ! a\n", "f:2: a topology has no use for %TAG"},
	} {
		text := c.start + strings.Repeat(c.item, maxNodes+1)
		if _, err := Parse("f", []byte(text)); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%q: got %.200v, want %s", c.item, err, c.want)
		}
	}
}

func TestARouterTooLargeToCheckIsRefused(t *testing.T) {
	text := "nodes: [{name: n}]\nrouters: [{name: r, node: n, interfaces: [{addresses: [" + strings.Repeat("10.0.0.1,", 9000) + "]}]}]"
	if _, err := Parse("f", []byte(text)); !strings.Contains(fmt.Sprint(err), "f:2: routers[0]: the routers up to this one have too many") {
		t.Errorf("got %.200v", err)
	}
}

func TestPunctuationBoundsTheNodes(t *testing.T) {
	var count func(*yaml.Node) int
	count = func(node *yaml.Node) int {
		nodes := 1
		for _, child := range node.Content {
			nodes += count(child)
		}
		return nodes
	}
	pieces := rapid.SampledFrom([]string{
		"a", "a", `"a"`, "- ", "-", "? ", "?", ": ", ":", ",", "[", "]", "{", "}", "\n", "\n ", " ", "&a ", "&a", "*a", "!a ", "#", "|\n",
	})
	rapid.Check(t, func(t *rapid.T) {
		item := strings.Join(rapid.SliceOfN(pieces, 1, 6).Draw(t, "item"), "")
		for _, around := range [][2]string{{"", ""}, {"[&a a,", "]"}, {"{&a a,", "}"}} {
			// What is missed once is missed many times, and then outweighs the document and its root.
			text := []byte(around[0] + strings.Repeat(item, 20) + around[1])
			var document yaml.Node
			if yaml.NewDecoder(bytes.NewReader(text)).Decode(&document) == nil && count(&document) > mostNodes(text)+2 {
				t.Fatalf("%q has %d nodes, not %d", text, count(&document), mostNodes(text))
			}
		}
	})
}
