package l3

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// TestMain runs the tests with a network and a /run of their own, since an agent sweeps every router that it finds.
func TestMain(m *testing.M) {
	const sealed = "SHUNT_TEST_SEALED"
	if os.Getenv(sealed) != "" {
		if err := syscall.Mount("tmpfs", "/var/run", "tmpfs", 0, ""); err != nil {
			fmt.Fprintln(os.Stderr, "cover /var/run:", err)
			os.Exit(1)
		}
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), sealed+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "run the tests in new namespaces, which needs root:", err)
		os.Exit(1)
	}
}

// memorySource has routers without ports, which need no Open vSwitch.
type memorySource struct {
	notices chan model.RouterNotice

	mu      sync.Mutex
	routers map[model.RouterID]*model.Router
	// failing fails every fetch that asks for it.
	failing model.RouterID
}

func (s *memorySource) Run(ctx context.Context, notices chan<- model.RouterNotice) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case notice := <-s.notices:
			notices <- notice
		}
	}
}

func (s *memorySource) RouterIDs(context.Context) ([]model.RouterID, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.routers)), nil
}

func (s *memorySource) Routers(_ context.Context, ids []model.RouterID) (found []*model.Router, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(ids, s.failing) {
		return nil, errAway
	}
	for _, id := range ids {
		if s.routers[id] != nil {
			found = append(found, s.routers[id])
		}
	}
	return found, nil
}

func (*memorySource) ReportVPN(context.Context, model.RouterID, []model.VPNState) error { return nil }

func (*memorySource) ReportFloatingIPs(context.Context, model.RouterID, statuses) error { return nil }
func (*memorySource) SetHAState(model.RouterID, model.HAState)                          {}
func (*memorySource) SetOutcome(model.RouterOutcome)                                    {}
func (*memorySource) ResetHAPorts(context.Context) error                                { return nil }
func (*memorySource) SetCounts(model.RouterCounts)                                      {}
func (*memorySource) Status() model.SourceStatus                                        { return model.SourceStatus{} }

func (s *memorySource) change(notice model.RouterNotice, edit func()) {
	s.mu.Lock()
	edit()
	s.mu.Unlock()
	s.notices <- notice
}

func newMemorySource(routers ...*model.Router) *memorySource {
	s := &memorySource{notices: make(chan model.RouterNotice), routers: map[model.RouterID]*model.Router{}}
	for _, r := range routers {
		s.routers[r.ID] = r
	}
	return s
}

func testConfig(t *testing.T) Config {
	dir := t.TempDir()
	settings := model.RouterSettings{
		InternalOnlyRouters: true, SyncInterval: 200 * time.Millisecond,
		OVS:      model.OVSSettings{Connection: "unix:" + dir + "/absent"},
		Metadata: model.MetadataSettings{Mark: 1, ConfigDir: dir}, Advertisements: model.AdvertisementSettings{ConfigDir: dir},
		Daemons: model.DaemonSettings{PIDDir: dir}, HA: model.HASettings{ConfigDir: dir}, StateDir: dir,
	}
	return Config{Settings: settings, Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))}
}

func startAgent(t *testing.T, source Source) *Agent {
	t.Helper()
	agent, err := New(testConfig(t), source)
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- agent.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
		shell(t, "ip -all netns delete")
	})
	return agent
}

func shell(t *testing.T, script string) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func eventually(t *testing.T, want string, get func() string) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for got := get(); got != want; got = get() {
		if time.Now().After(deadline) {
			t.Fatalf("got %q, want %q", got, want)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// states returns "ID=STATE" for each router.
func states(agent *Agent) func() string {
	return func() string {
		var words []string
		for _, router := range agent.Status().Routers {
			words = append(words, fmt.Sprintf("%s=%s", router.ID, router.State))
		}
		return strings.Join(words, " ")
	}
}

func namespaces(t *testing.T) func() string {
	return func() string { return shell(t, "echo $(ls /var/run/netns)") }
}

func TestNothingIsSweptUntilTheSourceHasAnsweredForEveryRouter(t *testing.T) {
	shell(t, "ip netns add qrouter-stale; ip netns add qrouter-unheard")
	source := newMemorySource(routersNamed(ids{"good", "unheard"})...)
	source.failing = "unheard"
	agent := startAgent(t, source)
	eventually(t, "good=up unheard=waiting", states(agent))
	if sync := agent.Status().Sync; sync.InSync || !strings.Contains(sync.Error, errAway.Error()) {
		t.Errorf("sync is %+v", sync)
	} else if waiting := strings.Join(sync.WaitingFor, "; "); !regexp.MustCompile(`the source to answer for router [^;]*unheard.*removal`).MatchString(waiting) {
		t.Errorf("it waits for %q", waiting)
	}
	if got := namespaces(t)(); got != "qrouter-good qrouter-stale qrouter-unheard" {
		t.Errorf("namespaces: %s", got)
	}
	source.change(model.RouterNotice{FullSync: true}, func() { source.failing = "" })
	eventually(t, "qrouter-good qrouter-unheard", namespaces(t))
	eventually(t, "good=up unheard=up", states(agent))
}

func TestInvalidRoutersAreRefusedAndLeftUntouched(t *testing.T) {
	shell(t, "ip netns add qrouter-ha; ip netns add qrouter-stale")
	source := newMemorySource(
		&model.Router{ID: "ha", AdminUp: true, HA: true},
		&model.Router{ID: "../escape", AdminUp: true}, &model.Router{ID: "plain", AdminUp: true})
	agent := startAgent(t, source)
	eventually(t, "qrouter-ha qrouter-plain", namespaces(t))
	eventually(t, "../escape=refused ha=refused plain=up", states(agent))
	if i := slices.IndexFunc(agent.Status().Routers, func(r admin.Router) bool { return strings.Contains(r.Error, "HA router") }); i != 1 {
		t.Errorf("status does not say why: %+v", agent.Status().Routers)
	}
	if rules := shell(t, "ip netns exec qrouter-ha iptables-save"); strings.Contains(rules, "neutron") {
		t.Errorf("the HA router got rules:\n%s", rules)
	}

	source.change(model.RouterNotice{Changed: ids{"plain"}, Removed: ids{"ha", "../escape"}}, func() {
		source.routers["plain"] = &model.Router{ID: "plain", AdminUp: true, HA: true}
	})
	eventually(t, "plain=refused", states(agent))
	eventually(t, "qrouter-plain", namespaces(t))
}

func TestForeignRulesAreNoticedWithoutANotice(t *testing.T) {
	agent := startAgent(t, newMemorySource(routersNamed(ids{"r"})...))
	eventually(t, "r=up", states(agent))
	foreign := func() string {
		answer := make(chan string, 1)
		agent.tasks.Do(func() { answer <- agent.queue.Entries["r"].built.Foreign })
		return <-answer
	}
	for _, test := range []struct{ add, remove, want string }{
		{"iptables -t raw -A PREROUTING -p tcp -j CT --notrack", "iptables -t raw -D PREROUTING 2", "iptables chain raw PREROUTING"},
		{"ip6tables -P FORWARD DROP", "ip6tables -P FORWARD ACCEPT", "ip6tables chain filter FORWARD"},
		{"nft add table inet firewall", "nft delete table inet firewall", "nftables table firewall"},
	} {
		shell(t, "ip netns exec qrouter-r "+test.add)
		eventually(t, test.want, foreign)
		shell(t, "ip netns exec qrouter-r "+test.remove)
		eventually(t, "", foreign)
	}
}
