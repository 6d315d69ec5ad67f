package model

import (
	"fmt"
	"regexp"
	"strconv"
)

// Release is a release of Neutron, by its major version. The stock agents of different releases name some things
// differently and have different defaults. Zero is a release that is not known yet.
type Release uint16

// The releases in which such a thing has changed.
const (
	Zed           Release = 21
	Release2023_1 Release = 22
	Release2023_2 Release = 23
	Release2024_1 Release = 24
	Release2024_2 Release = 25
)

// After Zed, releases are named by the year, of which each has two.
const firstReleaseYear = 2023

var releaseName = regexp.MustCompile(`^(2\d{3})\.([12])$`)

// String returns a name such as "zed" or "2025.1".
func (r Release) String() string {
	switch {
	case r < Zed:
		return "unknown"
	case r == Zed:
		return "zed"
	}
	return fmt.Sprintf("%d.%d", firstReleaseYear+(r-Release2023_1)/2, 1+(r-Release2023_1)%2)
}

// MarshalText is String.
func (r Release) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText is the inverse of String.
func (r *Release) UnmarshalText(text []byte) error {
	if string(text) == Zed.String() {
		*r = Zed
		return nil
	}
	if match := releaseName.FindSubmatch(text); match != nil {
		// The pattern admits only digits.
		if year, _ := strconv.Atoi(string(match[1])); year >= firstReleaseYear {
			*r = Release2023_1 + Release(2*(year-firstReleaseYear)) + Release(match[2][0]-'1')
			return nil
		}
	}
	return fmt.Errorf("%q is not zed or a later release, such as 2025.1", text)
}
