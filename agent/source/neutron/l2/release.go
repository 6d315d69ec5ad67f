package l2

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// releaseProbe finds the server's release where the node's own pulls do not: on a node without ports, and soon after
// an upgrade. A push only shows that it is time to ask, because the server also pushes in its agents' versions.
type releaseProbe struct {
	// port is the one to pull, or empty.
	port string
	busy bool
	// sent is what the agent has.
	sent model.Release
}

// suspectRelease takes a push of ports.
func (s *Source) suspectRelease(p rpc.Push) {
	if len(p.Objects) > 0 && !p.Deleted() && rpc.ReleaseOf(p.Objects[0].Version) > s.Release() {
		s.release.port = p.Objects[0].ID
	}
}

// startReleaseProbe leaves a failure to the next push.
func (s *Source) startReleaseProbe(ctx context.Context) {
	port := s.release.port
	if port == "" || s.release.busy {
		return
	}
	s.release.port, s.release.busy = "", true
	s.inBackground(ctx, func() error {
		_, err := s.Pull(ctx, rpc.Port, "id", []string{port})
		return err
	}, func(error) { s.release.busy = false })
}
