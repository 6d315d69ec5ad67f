package ruleset

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

const own = "own-"

func TestChangesNameOnlyWhatDiffers(t *testing.T) {
	have := Ruleset{"filter": {
		"FORWARD":     {Rules: []string{"-j " + own + "old", "-j theirs"}},
		own + "spare": {},
		own + "old":   {Rules: []string{"-j DROP"}},
		own + "same":  {Rules: []string{"a"}},
		own + "edit":  {Rules: []string{"a", "b"}},
		own + "order": {Rules: []string{"a", "b"}},
	}}
	want := Ruleset{"filter": {
		"FORWARD":     {Rules: []string{"-j " + own + "new"}},
		own + "new":   {Rules: []string{"a"}},
		own + "same":  {Rules: []string{"a"}},
		own + "edit":  {Rules: []string{"a", "c"}},
		own + "order": {Rules: []string{"b", "a"}},
	}}
	var got []string
	for _, change := range (Owner{Prefix: own}).Changes(have, want) {
		got = append(got, string(change.Action)+" "+change.Kind+" "+change.Text)
	}
	if diff := cmp.Diff([]string{
		"remove rule -t filter -A " + own + "edit b",
		"add rule -t filter -A " + own + "edit c",
		"add chain -t filter " + own + "new",
		"add rule -t filter -A " + own + "new a",
		"alter chain -t filter " + own + "order: the order of its rules",
		"remove rule -t filter -A " + own + "old -j DROP",
		"remove rule -t filter -A FORWARD -j " + own + "old",
		"add rule -t filter -I FORWARD 1 -j " + own + "new",
		"remove chain -t filter " + own + "spare",
	}, got); diff != "" {
		t.Error(diff)
	}
	if changes := (Owner{Prefix: own}).Changes(want, want); changes != nil {
		t.Errorf("equal rules differ: %v", changes)
	}
}
