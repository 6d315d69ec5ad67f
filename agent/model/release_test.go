package model

import "testing"

func TestReleasesHaveNeutronsMajorVersions(t *testing.T) {
	for name, want := range map[string]Release{"zed": 21, "2023.1": 22, "2024.2": 25, "2025.1": 26, "2026.2": 29, "2022.2": 0, "2025.3": 0, "": 0} {
		var got Release
		if err := got.UnmarshalText([]byte(name)); got != want || (err == nil) != (want != 0) || want != 0 && got.String() != name {
			t.Errorf("%q is read as %d, %s (%v), want %d", name, got, got, err, want)
		}
	}
}
