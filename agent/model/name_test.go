package model

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestNamesArePrintedAsOneWordOrInQuotes(t *testing.T) {
	for name, want := range map[Name]string{
		"": "", "web-1": "web-1", "данные": "данные", "my port": `"my port"`, "a\x1b[2J\nb": `"a\x1b[2J\nb"`, `"web"`: `"\"web\""`,
	} {
		if got := fmt.Sprint(name); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if got := Name(strings.Repeat("é", 255)).Short(); utf8.RuneCountInString(got) != shortName || !strings.HasSuffix(got, "é…") {
		t.Errorf("a long name is cut to %s", got)
	}
}

func FuzzNameStaysText(f *testing.F) {
	for _, seed := range []string{"web", "a\r\nb", "\x1b]0;x\a", "\u009b2J", "\x9b", "\u202eabc", "a\tb\x7f", "\u2028", `\"`, "\U000e0001", "😀"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name := Name(text)
		encoded, err := json.Marshal(name)
		var decoded Name
		if err != nil || json.Unmarshal(encoded, &decoded) != nil || utf8.ValidString(text) && decoded != name {
			t.Errorf("%q comes back from %s as %q: %v", text, encoded, string(decoded), err)
		}
		var textLog, jsonLog strings.Builder
		slog.New(slog.NewTextHandler(&textLog, nil)).Info("", "name", name)
		slog.New(slog.NewJSONHandler(&jsonLog, nil)).Info("", "name", name)
		for _, printed := range []string{name.String(), name.Short(), Label("id", name), string(encoded), textLog.String(), jsonLog.String()} {
			printed = strings.TrimSuffix(printed, "\n")
			if !utf8.ValidString(printed) || strings.ContainsFunc(printed, func(r rune) bool { return !strconv.IsPrint(r) }) {
				t.Errorf("%q is printed as %q", text, printed)
			}
		}
		if name.Is(name.String()) != (text != "") || name.Is(text) != (text != "") {
			t.Errorf("%q is not known by its own name", text)
		}
	})
}
