package rpctest

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
)

// The fuzz targets replace one value of a real message, since random bytes are hardly ever JSON.

// oddValues are the replacements that fuzzing starts from. The empty one removes the value.
var oddValues = []string{
	"", "null", "{}", "[]", "[null]", "[{}]", `""`, "0", "-1", "65536", "true", "x\n-A FORWARD -j ACCEPT", "fe80::1%x,actions=normal",
	"0.0.0.0", "::/0", "::ffff:10.0.0.1", "00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff", UUID(0),
}

// AddSeeds spreads the odd values over the places of each message.
func AddSeeds(f *testing.F, c Conversation) {
	for i, m := range c {
		f.Add(uint8(i), uint16(0), "null")
		for j := range 4 {
			_, _, places := Replace(m.Body, 0, "")
			f.Add(uint8(i), uint16(j*places/4+1), oddValues[(4*i+j)%len(oddValues)])
		}
	}
}

// Replace puts text, as JSON if it is that and else as a string, in one place. Place 0 is the whole.
func Replace(body json.RawMessage, place uint16, text string) (result json.RawMessage, path string, places int) {
	Rewrite(body, func(_ string, value any) any { places++; return value })
	var replacement any = text
	if text == "" {
		replacement = absent{}
	} else if json.Valid([]byte(text)) {
		replacement = json.RawMessage(text)
	}
	left := places - int(place)%places
	result = Rewrite(body, func(at string, value any) any {
		if left--; left != 0 {
			return value
		}
		path = at
		return replacement
	})
	return result, path, places
}

// plainValue could be an id, a number or an address.
var plainValue = regexp.MustCompile(`^[\w.:/-]*$`)

// ExpectNoInjection fails if text is in a command, unless it means nothing there or was there before.
func ExpectNoInjection(t *testing.T, text string, before, after Compiled) {
	t.Helper()
	has := func(c Compiled) bool { return strings.Contains(strings.Join(c.Commands, ""), text) }
	if has(after) && !has(before) && !plainValue.MatchString(strings.Trim(text, " ,=\n")) {
		t.Errorf("%q has become part of a command", text)
	}
}
