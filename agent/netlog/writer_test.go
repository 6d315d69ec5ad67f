package netlog

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"shunt/agent/model"
)

func startWriter(t *testing.T, output Output) *Writer[string] {
	w := NewWriter[string](model.NetworkLogSettings{RateLimit: 100, BurstLimit: 25}, output, slog.New(slog.DiscardHandler))
	go w.Run(t.Context())
	return w
}

func add(w *Writer[string], sender string) { w.Add(sender, func() string { return sender }) }

func TestFloodsHideNothingAndKeepToTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var quiet atomic.Uint64
		w := startWriter(t, func(_ time.Time, message string) error {
			if message == "quiet" {
				quiet.Add(1)
			}
			return nil
		})
		const milliseconds = 10_000
		for i := range milliseconds {
			add(w, "flood")
			add(w, "another")
			if i%50 == 0 {
				add(w, "quiet")
			}
			time.Sleep(time.Millisecond)
		}
		synctest.Wait()
		if written := w.Status().Written; written != 10*100+25 {
			t.Errorf("%d records in 10 s", written)
		}
		time.Sleep(time.Second)
		if status := w.Status(); quiet.Load() != milliseconds/50 || status.Written+status.LeftOut != 2*milliseconds+milliseconds/50 {
			t.Errorf("%d records of the quiet sender, and %+v", quiet.Load(), status)
		}
	})
}

func TestAFailingOutputShowsUntilItWorks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := startWriter(t, func(_ time.Time, message string) error {
			if message == "lost" {
				return errors.New("no space left")
			}
			return nil
		})
		add(w, "lost")
		synctest.Wait()
		if status := w.Status(); status.Error != "no space left" || status.LeftOut != 1 || status.Written != 0 {
			t.Errorf("%+v", status)
		}
		add(w, "kept")
		synctest.Wait()
		if status := w.Status(); status.Error != "" || status.Written != 1 {
			t.Errorf("%+v", status)
		}
	})
}
