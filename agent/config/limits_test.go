package config

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestConfigurationBeyondTheLimitsIsRefused(t *testing.T) {
	const start = "[DEFAULT]\nhost = a\n"
	full := start + strings.Repeat("#", maxFileSize-len(start))
	if host, err := load(t, full).Host(); host != "a" || err != nil {
		t.Errorf("a file of the greatest size: %q, %v", host, err)
	}
	for _, sources := range [][]Source{write(t, full+"#"), {{Path: "/dev/zero"}}} {
		if _, err := Load(sources); err == nil || !strings.Contains(err.Error(), "over 1 MiB") {
			t.Errorf("%v: got %v", sources, err)
		}
	}

	var doubling strings.Builder
	for i := range 64 {
		fmt.Fprintf(&doubling, "v%d = $v%d$v%[2]d\n", i, i+1)
	}
	for want, text := range map[error]string{
		errValueTooLong:   "host = $a$a$a\na = " + strings.Repeat("x", maxValueSize/2),
		errReferenceCycle: "host = $v0\nv64 = x\n" + doubling.String(),
	} {
		if _, err := load(t, "[DEFAULT]\n"+text).Host(); err == nil || !strings.Contains(err.Error(), want.Error()) {
			t.Errorf("got %.200v, want %v", err, want)
		}
	}
}

func TestErrorsOfALongListAreBounded(t *testing.T) {
	text := "[ovs]\nbridge_mappings = "
	for i := range 2 * maxErrors {
		text += fmt.Sprint("x", i, ",")
	}
	_, err := load(t, text).Switch()
	var joined interface{ Unwrap() []error }
	if !errors.As(err, &joined) || len(joined.Unwrap()) != maxErrors {
		t.Errorf("got %.200v", err)
	}
}

// Each line after a long name would cost that name's length.
func TestLongNamesAreRefused(t *testing.T) {
	long := strings.Repeat("n", maxFileSize/2)
	for text, want := range map[string]string{
		"[" + long + "]\n" + strings.Repeat("a=\n", maxFileSize/8):     "f:1: a name is over",
		"[a]\n" + long + "=\n" + strings.Repeat(" a\n", maxFileSize/8): "f:2: a name is over",
	} {
		if _, err := parseINI("f", text); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %.200v, want %s", err, want)
		}
	}
}

func TestWarningsOfALongListAreBounded(t *testing.T) {
	text := "[securitygroup]\npermitted_ethertypes = "
	for i := range 2 * maxErrors {
		text += fmt.Sprint(i, ",")
	}
	config := load(t, text)
	if _, err := config.Switch(); err != nil || len(config.Warnings()) != maxErrors {
		t.Errorf("got %d warnings (%v)", len(config.Warnings()), err)
	}
}
