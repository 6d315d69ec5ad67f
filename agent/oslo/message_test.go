package oslo

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"testing"
)

func TestBadEnvelopesAreRefusedWithoutBeingQuoted(t *testing.T) {
	for _, body := range []string{
		``, `token`, `["token"]`, `{"method": "token"}`,
		`{"oslo.version": "3.0", "oslo.message": "{}"}`,
		`{"oslo.version": "2.0", "oslo.message": "token"}`,
		`{"oslo.version": "2.0", "oslo.message": "{\"method\": [\"token\"]}"}`,
		`{"oslo.version": "2.0", "oslo.message": "{}"}` + strings.Repeat(" ", 100),
	} {
		if err := unseal([]byte(body), 100, new(request)); err == nil || strings.Contains(err.Error(), "token") {
			t.Errorf("%s: got %v", body, err)
		}
	}
}

func TestDispatchRefusesAsOsloDoes(t *testing.T) {
	e := Endpoint{Version: "1.4", Methods: map[string]Method{
		"known": func(context.Context, json.RawMessage) error { return nil },
	}}
	for _, c := range []struct {
		request request
		class   string
	}{
		{request{Method: "known"}, ""},
		{request{Method: "known", Version: "1.4"}, ""},
		{request{Method: "known", Version: "1.10"}, "UnsupportedVersion"},
		{request{Method: "known", Version: "2.0"}, "UnsupportedVersion"},
		{request{Method: "known", Version: "new"}, "UnsupportedVersion"},
		{request{Method: "known", Namespace: "other"}, "UnsupportedVersion"},
		{request{Method: "unknown"}, "NoSuchMethod"},
	} {
		var class string
		if remote, ok := errors.AsType[*RemoteError](e.dispatch(t.Context(), &c.request)); ok {
			class = remote.Class
		}
		if class != c.class {
			t.Errorf("%+v: got %q, want %q", c.request, class, c.class)
		}
	}
}

func TestRecentIDsAreBounded(t *testing.T) {
	var seen recentIDs
	if !seen.add("first") || seen.add("first") {
		t.Fatal("a duplicate was not recognised")
	}
	for i := range len(seen.order) {
		seen.add(strconv.Itoa(i))
	}
	if len(seen.known) != len(seen.order) || !seen.add("first") {
		t.Errorf("%d ids are kept, want the latest %d", len(seen.known), len(seen.order))
	}
}
