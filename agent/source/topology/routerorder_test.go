package topology

import (
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"shunt/agent/model"
)

// The agent fetches only what the notices name, and may be too busy to take one before the next reload.
func TestAnyOrderOfReloadsAndRouterNoticesEndsAsAFreshStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "t.yaml")
	edits := [][2]string{
		{"{address: 10.1.0.9}, ", ""}, {"[10.2.0.5]}", "[10.2.0.5], address_pairs: [{address: 10.2.0.9}]}"},
		{`"fa:16:3e:00:00:01"`, `"fa:16:3e:00:00:11"`}, {"node: outer", "node: net1"}, {"node: inner", "node: idle2"},
		{"  - {name: b, ", "#"}, {"[net2, net1]", "[net2, inner]"}, {"vrid: 7", "vrid: 9"},
	}
	write := func(t *rapid.T) {
		text := strings.Replace(spreadTopology, "{name: idle}", "{name: idle2, tunnel_address: 10.91.0.5}", 1)
		for _, edit := range edits {
			if rapid.Bool().Draw(t, edit[0]) {
				text = strings.Replace(text, edit[0], edit[1], 1)
			}
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			host := rapid.SampledFrom([]string{"net1", "outer", "inner"}).Draw(t, "host")
			reloads, notices := make(chan os.Signal), make(chan model.RouterNotice)
			start := func() (*RouterSource, map[model.RouterID]*model.Router) {
				s, err := NewRouterSource(path, host, reloads, slog.New(slog.DiscardHandler))
				if err != nil {
					t.Fatal(err)
				}
				return s, maps.Clone(*s.routers.Load())
			}
			write(t)
			s, have := start()
			go func() { _ = s.Run(t.Context(), notices) }() // It returns only nil.
			for left := rapid.IntRange(1, 5).Draw(t, "reloads"); left > 0; left-- {
				write(t)
				reloads <- syscall.SIGHUP
				synctest.Wait()
				if left > 1 && rapid.Bool().Draw(t, "the agent is busy") {
					continue
				}
				notice := <-notices
				ids := notice.Changed
				if notice.FullSync {
					ids, _ = s.RouterIDs(t.Context())
					clear(have)
				}
				maps.DeleteFunc(have, func(id model.RouterID, _ *model.Router) bool { return slices.Contains(ids, id) })
				routers, _ := s.Routers(t.Context(), ids)
				for _, router := range routers {
					have[router.ID] = router
				}
			}
			_, want := start()
			if diff := cmp.Diff(want, have, byValue); diff != "" {
				t.Fatalf("-fresh +reloaded:\n%s", diff)
			}
		})
	})
}
