package opening

import (
	"sync"
	"time"
)

const (
	watchInterval = time.Second / 2
	// foreignLimit is how soon a flow or a rule that someone adds takes effect, even if they cannot be read.
	foreignLimit = 2 * time.Second
)

// finding is what a watch has last seen of flows or rules that are not the agent's. One of those may treat a connection
// in a way that neither its ports' rules nor another connection on its path can tell.
type finding struct {
	mu sync.Mutex
	// cleanAt is the last time at which there were none. Otherwise text says where they are.
	cleanAt time.Time
	text    string
}

// note records the result of a look that began at some time.
func (f *finding) note(began time.Time, text string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.text = text; text == "" {
		f.cleanAt = began
	}
}

func (f *finding) cleanFor() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return foreignLimit - time.Since(f.cleanAt)
}

func (f *finding) reason() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.text
}
