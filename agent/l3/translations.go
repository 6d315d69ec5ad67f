package l3

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"shunt/agent/model"
	"shunt/loader"
)

// Together these bound what guests can make the agent do. An answer holds for 10 s, and the programs have room for
// all that are given in that time.
const (
	answersAtOnce = 128
	answerPause   = 20 * time.Millisecond
)

// questionWait is how long the agent can take to notice that it is to stop.
const questionWait = 250 * time.Millisecond

// answer tells the fast path, as it asks, how the routers translate connections for SNAT and port forwarding.
func (f *accelerator) answer(ctx context.Context) error {
	failing := false
	for f.settings.Enabled && ctx.Err() == nil {
		err := f.maps.Answer(time.Now().Add(questionWait), answersAtOnce, f.translations)
		if errors.Is(err, loader.ErrNotLoaded) {
			time.Sleep(questionWait)
			continue
		}
		if err != nil && !failing {
			f.log.Warn("connections with SNAT or port forwarding stay in their namespace", "error", err)
		}
		failing = err != nil
		time.Sleep(answerPause)
	}
	return nil
}

func (f *accelerator) translations(id model.RouterID, tuples []model.Tuple) (map[model.Tuple]model.Translation, error) {
	found, err := f.node.Translations(id, tuples)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // The router has just been removed.
	}
	return found, err
}
