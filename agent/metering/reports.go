package metering

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"shunt/agent/linux/files"
	"shunt/agent/metering/ledger"
	"shunt/agent/model"
)

var errDamaged = errors.New("the ledger is damaged")

// loadLedger returns an empty ledger if there is no file, and together with errDamaged.
func loadLedger(path string) (*ledger.Ledger, error) {
	book := ledger.New()
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return book, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the ledger: %w", err)
	}
	if err := json.Unmarshal(text, book); err != nil {
		return ledger.New(), fmt.Errorf("%w: %s: %w", errDamaged, path, err)
	}
	if book.Counters == nil || book.Open == nil ||
		slices.Contains(slices.Collect(maps.Values(book.Counters)), nil) || slices.Contains(slices.Collect(maps.Values(book.Open)), nil) {
		return ledger.New(), fmt.Errorf("%w: %s has a null", errDamaged, path)
	}
	return book, nil
}

func (a *Agent) save() {
	text, err := json.Marshal(a.ledger)
	if err == nil {
		err = files.Replace(a.config.Settings.LedgerPath, string(text), 0o600)
	}
	if err != nil {
		err = fmt.Errorf("save the ledger: %w", err)
		if a.unsaved == nil {
			a.log.Error("reports are held back until there is room in state_path", "error", err)
		}
	}
	a.unsaved = err
}

func (a *Agent) closeReports() {
	if len(a.ledger.Open) == 0 {
		return
	}
	a.ledger.Close(time.Now())
	a.save()
	a.sending.Due = len(a.ledger.Outbox) > 0
}

// sendTimeout bounds the wait for the broker to take one report.
const sendTimeout = time.Minute

// send returns how many of the reports have been delivered.
func (a *Agent) send(ctx context.Context, reports []model.Usage) (int, error) {
	for i, usage := range reports {
		ctx, cancel := context.WithTimeout(ctx, sendTimeout)
		err := a.notifier.Notify(ctx, usage)
		cancel()
		if err != nil {
			return i, fmt.Errorf("report the traffic: %w", err)
		}
	}
	return len(reports), nil
}

func (a *Agent) noteSent(sent int) {
	if sent > 0 {
		a.ledger.Outbox = a.ledger.Outbox[sent:]
		a.metrics.Reported(sent)
		a.save()
	}
}

func (a *Agent) startSending(ctx context.Context, now time.Time) {
	if a.unsaved != nil {
		a.save()
	}
	if a.unsaved != nil || !a.sending.Start(now) {
		return
	}
	// A stop lets the reports under way finish, and needs to know how far they have got.
	reports := slices.Clone(a.ledger.Outbox)
	a.tasks.Spawn(ctx, func() func() {
		sendCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(ctx, func() { time.AfterFunc(stopTimeout, cancel) })()
		sent, err := a.send(sendCtx, reports)
		a.sent.Store(int64(sent))
		return func() {
			if err != nil {
				a.log.Warn("reports are kept until they can be delivered", "error", err)
			}
			a.noteSent(int(a.sent.Swap(0)))
			a.sending.Finish(err)
		}
	})
}

// finish measures and reports once more, when the loop and its tasks have ended. What fails is left to the next start.
func (a *Agent) finish(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	a.noteSent(int(a.sent.Swap(0)))
	a.pass(ctx, true, false)
	if len(a.ledger.Outbox) == 0 {
		a.closeReports()
	}
	if a.unsaved != nil {
		return
	}
	sent, err := a.send(ctx, a.ledger.Outbox)
	if err != nil {
		a.log.Warn("reports are kept for the next start", "error", err)
	}
	a.noteSent(sent)
}
