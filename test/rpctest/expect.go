package rpctest

import (
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"shunt/agent/model"
)

// Main gives the property tests the same cases in every run. scripts/fuzz tries others, with -rapid.seed=0.
func Main(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "30")); err != nil {
		panic(err)
	}
	m.Run()
}

// Quiet logs nothing.
var Quiet = slog.New(slog.DiscardHandler)

// Expect fails the test if got differs from want. Empty equals nil.
func Expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	options := []cmp.Option{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()}
	if diff := cmp.Diff(want, got, options...); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// Compiled is all that the compilers make of what a source has said.
type Compiled struct {
	// Commands are flows, iptables rules and daemons' configurations, line by line.
	Commands []string
	// Data is what reaches the node in binary: map entries, links and routes.
	Data []string
}

// AddCommands adds each line of text.
func (c *Compiled) AddCommands(text string) {
	c.Commands = slices.AppendSeq(c.Commands, strings.Lines(text))
}

// AddData adds values as text.
func (c *Compiled) AddData(values ...any) {
	for _, value := range values {
		c.Data = append(c.Data, fmt.Sprintf("%+v", value))
	}
}

// Families are both of them.
var Families = []model.Family{model.IPv4, model.IPv6}

// ExpectSame ends a property test if got differs from want.
func ExpectSame(t *rapid.T, got, want Compiled) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("-in order +out of order:\n%s", diff)
	}
}

// TakeAny removes a random item of a list that is not empty.
func TakeAny[T any](t *rapid.T, list *[]T) T {
	i := rapid.IntRange(0, len(*list)-1).Draw(t, "which")
	item := (*list)[i]
	*list = slices.Delete(*list, i, i+1)
	return item
}
