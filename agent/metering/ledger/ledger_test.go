package ledger

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

func packets(n uint64) model.Traffic { return model.Traffic{Packets: n, Bytes: 100 * n} }

func TestAGaugeSurvivesAReset(t *testing.T) {
	var g Gauge
	for _, step := range [][2]uint64{{5, 5}, {5, 0}, {9, 4}, {2, 2}, {3, 1}} {
		if got := g.Read(packets(step[0])); got != packets(step[1]) {
			t.Errorf("a reading of %d gained %v, want %d packets", step[0], got, step[1])
		}
	}
	if g.Total != packets(12) {
		t.Errorf("the total is %v", g.Total)
	}
}

func drain(l *Ledger) (reports []string) {
	for _, u := range l.Outbox {
		reports = append(reports, fmt.Sprintf("%s %s/%s %d in %s", u.Resource, u.Project, u.Router, u.Packets, u.Last.Sub(u.Since)))
	}
	l.Outbox = nil
	return reports
}

func TestReportsFollowOneAnother(t *testing.T) {
	l, c, at := New(), &Counter{Label: "l", Project: "p"}, func(s int64) time.Time { return time.Unix(s, 0) }
	l.Add(c, packets(1), false, at(10))
	l.Add(c, packets(2), false, at(40))
	l.Close(at(41))
	l.Add(c, packets(0), false, at(70))
	l.Close(at(71))
	l.Close(at(101))
	if got, want := drain(l), []string{"l p/ 3 in 30s", "l p/ 0 in 30s"}; !slices.Equal(got, want) || len(l.Open) > 0 {
		t.Errorf("reported %q, want %q; %d are open", got, want, len(l.Open))
	}
}

func TestEachProjectPaysForItsOwnPartOfASharedLabel(t *testing.T) {
	l, now := New(), time.Unix(1, 0)
	l.Add(&Counter{Label: "all", LabelShared: true, Router: "a", Project: "p"}, packets(1), false, now)
	l.Add(&Counter{Label: "all", LabelShared: true, Router: "b", Project: "q"}, packets(2), false, now)
	l.Close(now)
	if got, want := drain(l), []string{"all p/ 1 in 0s", "all q/ 2 in 0s"}; !slices.Equal(got, want) {
		t.Errorf("reported %q, want %q", got, want)
	}
}

func TestGranularReports(t *testing.T) {
	l, now := New(), time.Unix(1, 0)
	l.Add(&Counter{Label: "all", LabelShared: true, Router: "a", Project: "p"}, packets(1), true, now)
	l.Add(&Counter{Label: "all", LabelShared: true, Router: "b", Project: "q"}, packets(2), true, now)
	l.Add(&Counter{Label: "own", Router: "b", Project: "q"}, packets(4), true, now)
	l.Close(now)
	want := []string{
		"label-all all/ 3 in 0s", "label-own q/ 4 in 0s",
		"project-p p/ 1 in 0s", "project-p-label-all p/ 1 in 0s",
		"project-q q/ 6 in 0s", "project-q-label-all q/ 2 in 0s", "project-q-label-own q/ 4 in 0s",
		"router-a p/a 1 in 0s", "router-a-label-all p/a 1 in 0s",
		"router-b q/b 6 in 0s", "router-b-label-all q/b 2 in 0s", "router-b-label-own q/ 4 in 0s",
	}
	if got := drain(l); !slices.Equal(got, want) {
		t.Errorf("reported %q,\nwant %q", got, want)
	}
}
