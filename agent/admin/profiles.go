package admin

import (
	"bytes"
	"context"
	"errors"
	"runtime/pprof"
	"time"
)

// TopicProfiles is offered by both agents, as Profiles.
const TopicProfiles Topic = "profiles"

// Profiles holds an agent's profiles in pprof's format. They have stacks and counts, but no contents of memory.
type Profiles struct {
	CPU       []byte `json:"cpu"`
	Heap      []byte `json:"heap"`
	Goroutine []byte `json:"goroutine"`
}

const cpuProfileTime = 2 * time.Second

func takeProfiles(ctx context.Context) (Profiles, error) {
	var cpu, heap, goroutine bytes.Buffer
	if err := pprof.StartCPUProfile(&cpu); err != nil {
		return Profiles{}, err
	}
	select {
	case <-time.After(cpuProfileTime):
	case <-ctx.Done():
	}
	pprof.StopCPUProfile()
	err := errors.Join(pprof.Lookup("heap").WriteTo(&heap, 0), pprof.Lookup("goroutine").WriteTo(&goroutine, 0))
	return Profiles{cpu.Bytes(), heap.Bytes(), goroutine.Bytes()}, err
}
