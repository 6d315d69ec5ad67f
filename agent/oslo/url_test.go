package oslo

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestTransportURLIsReadAsOsloReadsIt(t *testing.T) {
	for raw, want := range map[string]struct {
		brokers     []broker
		virtualHost string
	}{
		"rabbit://":             {[]broker{{"localhost", "5672", "guest", "guest"}}, "/"},
		"rabbit://u:p@h//":      {[]broker{{"h", "5672", "u", "p"}}, "/"},
		"rabbit://h/n?ssl=1":    {[]broker{{"h", "5672", "guest", "guest"}}, "n"},
		"rabbit://u:p@h:/%2Fn":  {[]broker{{"h", "5672", "u", "p"}}, "/n"},
		"rabbit://u:a@b:c%@h/n": {[]broker{{"h", "5672", "u", "a@b:c%"}}, "n"},
		"rabbit://u%40x:p%2Fq+@h1:1,v:w@[2001:db8::1]:2,/": {
			[]broker{{"h1", "1", "u@x", "p/q+"}, {"2001:db8::1", "2", "v", "w"}}, "/"},
	} {
		got, err := parseURL(raw)
		if err != nil {
			t.Fatalf("%s: %v", raw, err)
		}
		if diff := cmp.Diff(want.brokers, got.brokers, cmp.AllowUnexported(broker{})); diff != "" {
			t.Errorf("%s: brokers (-want +got):\n%s", raw, diff)
		}
		if got.virtualHost != want.virtualHost {
			t.Errorf("%s: virtual host %q, want %q", raw, got.virtualHost, want.virtualHost)
		}
	}
}

func TestBadTransportURLIsRefusedWithoutItsPassword(t *testing.T) {
	for raw, want := range map[string]string{
		"amqp://u:secret@h/":         "rabbit://",
		"u:secret@h":                 "rabbit://",
		"rabbit://u:secret/x@h/":     "percent-encoded",
		"rabbit://u:1?secret@h/":     "percent-encoded",
		"rabbit://u:1#secret@h/":     "percent-encoded",
		"rabbit://u:1,secret@h/":     "percent-encoded",
		"rabbit://u:secret":          "port",
		"rabbit://u:secret@h:70000/": "port",
		"rabbit://u:secret@[::1/":    "host",
	} {
		_, err := New(Config{TransportURL: raw}, slog.Default())
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v, want an error with %q and without the password", raw, err, want)
		}
	}
}

func TestLocationHasNoCredentials(t *testing.T) {
	c, err := New(Config{TransportURL: "rabbit://u:secret@a,u:secret@[::1]:1/cell%201"}, slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	if got, want := c.Location(), "rabbit://a:5672,[::1]:1/cell%201"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
