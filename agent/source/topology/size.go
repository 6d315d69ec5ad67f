package topology

import (
	"bytes"
	"fmt"
)

// maxNodes bounds the keys, values and comments of a file. The YAML library builds them all before anything can be
// looked at, and takes some 200 bytes for each.
const maxNodes = 1 << 19

// checkSize refuses a text that the library would need too much memory or time for.
func checkSize(name string, text []byte) error {
	if len(text) > maxFileSize {
		return fmt.Errorf("%s: the file is over %d MiB", name, maxFileSize>>20)
	}
	// This leaves the punctuation of UTF-16 as it is in UTF-8.
	text = bytes.ReplaceAll(text, []byte{0}, nil)
	// Each use of such a directive copies it.
	if i := bytes.Index(text, []byte("%TAG")); i >= 0 {
		return fmt.Errorf("%s:%d: a topology has no use for %%TAG; remove it", name, 1+bytes.Count(text[:i], []byte("\n")))
	}
	if mostNodes(text) > maxNodes {
		return fmt.Errorf("%s: the file may hold more than %d keys, values and comments", name, maxNodes)
	}
	return nil
}

// mostNodes bounds the nodes of a YAML text by its punctuation, without which none begins. It does not know where
// comments and quoted text are, so their punctuation counts too.
func mostNodes(text []byte) (nodes int) {
	// A hyphen or a colon within a word, as in a name or an address, is part of it.
	inWord := func(i int) bool { return i > 0 && i+1 < len(text) && isWordByte(text[i-1]) && isWordByte(text[i+1]) }
	// keyed says that the last mark was one after which a key has been counted.
	keyed := false
	for i, mark := range text {
		switch {
		case mark == '{', mark == ',':
			nodes += 2 // A key and its value, which need not be written.
		case mark == '?':
			nodes += 3 // The same, and perhaps their mapping.
		case mark == ':' && !inWord(i) && keyed:
			nodes++ // In a list, the mapping of one pair.
		case mark == ':' && !inWord(i):
			nodes += 2
		case mark == '-' && !inWord(i), mark == '[':
			nodes++
		// An anchor or a comment costs as much as a node. An alias may end at a colon.
		case mark == '&', mark == '#', mark == '*':
			nodes++
		case mark != ']' && mark != '}':
			continue
		}
		keyed = mark == '{' || mark == ','
	}
	return nodes
}

func isWordByte(b byte) bool {
	return '0' <= b && b <= ':' || 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z'
}

// maxComparisons bounds the work of checking all routers, each of whose entries is compared with others.
const maxComparisons = 1 << 26

// comparisons bounds the work of checking the router.
func (r *Router) comparisons() int {
	legs := len(r.centralNodes())
	for _, port := range r.Interfaces {
		legs += 1 + len(port.Addresses) + len(port.SNATAddresses)
	}
	if r.Gateway != nil {
		legs += len(r.Gateway.Addresses) + len(r.Gateway.NextHops)
	}
	total := legs*(legs+len(r.FloatingIPs)) + len(r.Routes)*(3*legs+len(r.FloatingIPs))
	if r.NDPProxy != nil {
		total += legs * len(r.NDPProxy.Addresses)
	}
	for _, floating := range r.FloatingIPs {
		total += len(floating.PortForwardings) * (legs + len(floating.PortForwardings)/2)
	}
	return total
}
