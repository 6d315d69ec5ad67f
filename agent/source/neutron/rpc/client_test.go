package rpc

import (
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestVersions(t *testing.T) {
	type outcome struct{ Readable, Polled bool }
	for version, want := range map[string]outcome{
		"1.7": {Readable: true}, "1.10": {Readable: true}, "1.12": {Readable: true, Polled: true},
		"1.6": {}, "2.7": {}, "": {},
	} {
		c := &Client{Log: slog.New(slog.DiscardHandler), unknownVersions: map[Resource]bool{}}
		err := c.checkVersion(Port, version)
		if got := (outcome{err == nil, len(c.unknownVersions) > 0}); got != want {
			t.Errorf("version %q: got %+v, want %+v", version, got, want)
		}
	}
}

func TestSuspectsAreRetriedAloneAndLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBacklog[int]()
		for key := range 2 {
			b.Finish(key, errors.New("refused"))
		}
		if batch := b.Take(10); batch != nil {
			t.Errorf("%v is taken before its back-off ends", batch)
		}
		time.Sleep(time.Second)
		b.Add(7)
		if batch := b.Take(10); !slices.Equal(batch, []int{7}) {
			t.Errorf("the first batch is %v", batch)
		}
		if sizes := []int{len(b.Take(10)), len(b.Take(10)), len(b.Take(10))}; !slices.Equal(sizes, []int{1, 1, 0}) {
			t.Errorf("the next batches have the sizes %v", sizes)
		}
	})
}
