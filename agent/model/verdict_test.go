package model

import "testing"

func TestOnlyUnanimousGrantsAccelerate(t *testing.T) {
	silent := Verdict{}.Reason()
	if silent == "" {
		t.Error("the zero verdict gives status no reason")
	}
	for name, c := range map[string]struct {
		verdicts []Verdict
		granted  bool
		reason   string
	}{
		"nobody was asked":  {nil, false, silent},
		"one is silent":     {[]Verdict{Accelerate(), {}}, false, silent},
		"two refuse":        {[]Verdict{AccelerateExcept("a"), StaySlow("b"), StaySlow("c")}, false, "b"},
		"all grant":         {[]Verdict{Accelerate(), Accelerate()}, true, ""},
		"some name a limit": {[]Verdict{AccelerateExcept("a"), Accelerate(), AccelerateExcept("b")}, true, "a; b"},
	} {
		if got := Unanimous(c.verdicts...); got.Granted() != c.granted || got.Reason() != c.reason {
			t.Errorf("%s: granted %t with the reason %q, want %t with %q", name, got.Granted(), got.Reason(), c.granted, c.reason)
		}
	}
}
