package apply

import (
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"shunt/agent/model"
)

func TestAllocationsLastUntilTheyAreReleased(t *testing.T) {
	dir := t.TempDir()
	links, priorities := filepath.Join(dir, "fip-linklocal-networks"), filepath.Join(dir, "fip-priorities")
	for path, text := range map[string]string{links: "old,169.254.64.0/31\nbad,10.0.0.0/8\nnonsense\n", priorities: "203.0.113.1,32768\n"} {
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	a := newAllocator(dir)
	allocate := func(id model.RouterID, addresses ...string) {
		t.Helper()
		var parsed []netip.Addr
		for _, address := range addresses {
			parsed = append(parsed, netip.MustParseAddr(address))
		}
		if _, _, err := a.allocate(id, parsed); err != nil {
			t.Fatal(err)
		}
	}
	expect := func(err error, want string) {
		t.Helper()
		linkText, _ := os.ReadFile(links)
		priorityText, _ := os.ReadFile(priorities)
		if got := strings.Join(strings.Fields(string(linkText)+string(priorityText)), " "); got != want || err != nil {
			t.Fatalf("the files hold %q (%v), want %q", got, err, want)
		}
	}
	allocate("bad", "203.0.113.2")
	allocate("old", "203.0.113.1")
	expect(a.save(), "bad,169.254.64.2/31 old,169.254.64.0/31 203.0.113.1,32768 203.0.113.2,32769")
	// A floating IP that moves is asked for by its new router before the old one has let go.
	allocate("bad", "203.0.113.1")
	expect(a.release("bad", true), "bad,169.254.64.2/31 old,169.254.64.0/31 203.0.113.1,32768")
	a.want("old", nil)
	expect(a.release("old", false), "bad,169.254.64.2/31 203.0.113.1,32768")
}

func TestRoutersCannotShareALinkDevice(t *testing.T) {
	a := newAllocator(t.TempDir())
	if _, _, err := a.allocate("0123456789-a", nil); err != nil {
		t.Fatal(err)
	}
	if _, _, err := a.allocate("0123456789-b", nil); err == nil || !strings.Contains(err.Error(), "fpr-0123456789") {
		t.Errorf("got %v", err)
	}
}

func TestAFullPoolTakesBackOnlyWhatNoRouterHolds(t *testing.T) {
	l := &pool{size: 2, value: strconv.Itoa, entries: map[string]string{"a": "0", "gone": "1"}, holders: map[string]model.RouterID{}}
	parse := func(text string) (string, bool) { return text, text != "" }
	for _, test := range []struct{ key, want string }{{"a", "0"}, {"b", "1"}, {"c", ""}} {
		if got, err := take(l, test.key, "r", parse); got != test.want || (err == nil) != (test.want != "") {
			t.Errorf("%s got %q, %v; want %q", test.key, got, err, test.want)
		}
	}
}
