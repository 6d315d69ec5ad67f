package admin

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

type verdicts struct{ alive, ready error }

func (v verdicts) Alive() error { return v.alive }
func (v verdicts) Ready() error { return v.ready }

func get(handler http.Handler, path string) (int, string) {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, path, nil))
	return response.Code, response.Body.String()
}

var agentNames = []string{"L2", "L3", "DHCP", "metadata", "metering"}

// expositions returns what each of those serves on a node with every feature on, and with that many of everything.
func expositions(size int) []string {
	switching := SwitchStatus{FastPath: FastPath{Enabled: true, Hits: 7, Bytes: 700, MissReasons: map[string]uint64{"ttl": 2}}}
	switching.FastPath.Opening = Opening{Enabled: true, Opened: 5, TableFull: 4, Disagreements: 3}
	switching.Services = []Service{{Name: "dhcp", Ports: size, Packets: map[PacketOutcome]uint64{PacketAnswered: 6}}}
	switching.NetworkLog = &NetworkLog{Written: 2}
	switching.Drops = model.Drops{model.DropSpoofed: 9}
	switching.Ports = []Port{{ID: "spoofer", State: PortDown, Drops: model.Drops{model.DropSpoofed: 8}}}
	routing := RoutingStatus{NetworkLog: &NetworkLog{Written: 3}}
	var dhcp DHCPStatus
	metadata := MetadataStatus{Requests: map[RequestOutcome]uint64{RequestAnswered: uint64(size)}}
	for i := range size {
		dhcp.Networks = append(dhcp.Networks, DHCPNetwork{State: networkStates[i%len(networkStates)], Ports: 3})
		switching.Ports = append(switching.Ports, Port{ID: model.PortID(fmt.Sprint(i)), State: portStates[i%len(portStates)]})
		routing.Routers = append(routing.Routers,
			Router{ID: model.RouterID(fmt.Sprint(i)), State: routerStates[i%len(routerStates)], FloatingIPs: 2})
	}
	rpc := NewRPCMetrics()
	rpc.Called("report_state", time.Second, "")
	rpc.Called("report_state", time.Minute, CallTimedOut)
	rpc.Called("report_state", 0, CallDisconnected)
	fill := func() []MapFill { return []MapFill{{"flows", 3, 16}} }
	_, l2 := get(MetricsHandler(L2, "1", verdicts{}, rpc, NewSwitchMetrics(func() SwitchStatus { return switching }, fill)), "/metrics")
	_, l3 := get(MetricsHandler(L3, "1", verdicts{}, rpc, NewRoutingMetrics(func() RoutingStatus { return routing })), "/metrics")
	_, networks := get(MetricsHandler(DHCP, "1", verdicts{}, rpc, NewDHCPMetrics(func() DHCPStatus { return dhcp })), "/metrics")
	_, requests := get(MetricsHandler(Metadata, "1", verdicts{}, rpc, NewMetadataMetrics(func() MetadataStatus { return metadata })), "/metrics")
	metering := MeteringStatus{Labels: make([]MeteredLabel, size)}
	_, labels := get(MetricsHandler(Metering, "1", verdicts{}, rpc, NewMeteringMetrics(func() MeteringStatus { return metering })), "/metrics")
	return []string{l2, l3, networks, requests, labels}
}

func TestValues(t *testing.T) {
	all := strings.Join(expositions(12), "")
	for _, line := range []string{
		`shunt_ports{agent="l2",state="up"} 2`,
		`shunt_drops_total{agent="l2",reason="spoofed"} 9`,
		`shunt_drops_total{agent="l2",reason="invalid"} 0`,
		`shunt_port_drops_total{agent="l2",port="spoofer",reason="spoofed"} 8`,
		`shunt_fastpath_hits_total{agent="l2"} 7`,
		`shunt_fastpath_bytes_total{agent="l2"} 700`,
		`shunt_fastpath_misses_total{agent="l2",reason="ttl"} 2`,
		`shunt_fastpath_opening_enabled{agent="l2"} 1`,
		`shunt_fastpath_connections_opened_total{agent="l2"} 5`,
		`shunt_fastpath_table_full_total{agent="l2"} 4`,
		`shunt_fastpath_disagreements_total{agent="l2"} 3`,
		`shunt_fastpath_map_entries{agent="l2",map="flows"} 3`,
		`shunt_fastpath_map_capacity{agent="l2",map="flows"} 16`,
		`shunt_routers{agent="l3",state="failed"} 3`,
		`shunt_dhcp_networks{agent="dhcp",state="failed"} 2`,
		`shunt_dhcp_ports{agent="dhcp"} 36`,
		`shunt_metadata_requests_total{agent="metadata",outcome="answered"} 12`,
		`shunt_floating_ips{agent="l3"} 24`,
		`shunt_rpc_duration_seconds_count{agent="l3",method="report_state"} 2`,
		`shunt_rpc_failures_total{agent="l3",method="report_state",reason="timeout"} 1`,
		`shunt_rpc_failures_total{agent="l3",method="report_state",reason="exception"} 0`,
	} {
		if !strings.Contains(all, "\n"+line+"\n") {
			t.Errorf("missing: %s", line)
		}
	}
}

var sample = regexp.MustCompile(`(?m)^(shunt_\w+)\{(.*)\} `)

func TestAFullNodeHasTheSeriesOfAnEmptyOne(t *testing.T) {
	series := func(texts []string) []string { return sample.FindAllString(strings.Join(texts, ""), -1) }
	empty, full := series(expositions(0)), series(expositions(1000))
	if diff := cmp.Diff(empty, full); diff != "" || len(empty) == 0 {
		t.Errorf("%d series when empty; -empty +full:\n%s", len(empty), diff)
	}
}

func TestPromtoolAcceptsTheMetrics(t *testing.T) {
	for _, text := range expositions(1) {
		check := exec.Command("promtool", "check", "metrics")
		check.Stdin = strings.NewReader(text)
		if output, err := check.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
	}
}

var (
	family    = regexp.MustCompile(`(?m)^# HELP (shunt_\w+) (.*)\n# TYPE \w+ (\w+)\n\w+\{(.*)\} `)
	labelName = regexp.MustCompile(`(\w+)="`)
)

func TestTheManualListsEveryMetric(t *testing.T) {
	texts := expositions(1)
	rows := map[string]string{}
	for _, f := range family.FindAllStringSubmatch(strings.Join(texts, ""), -1) {
		name, help, kind := f[1], f[2], f[3]
		var labels []string
		for _, label := range labelName.FindAllStringSubmatch(f[4], -1) {
			if label[1] != "agent" && label[1] != "le" {
				labels = append(labels, "`"+label[1]+"`")
			}
		}
		var having []string
		for i, text := range texts {
			if strings.Contains(text, "# HELP "+name+" ") {
				having = append(having, agentNames[i])
			}
		}
		agents := strings.Join(having, ", ")
		if len(having) == len(texts) {
			agents = "all"
		}
		rows[name] = fmt.Sprintf("| `%s` | %s | %s | %s | %s |", name, agents, kind, strings.Join(labels, ", "), strings.TrimSuffix(help, "."))
	}
	manual, err := os.ReadFile("../../docs/reference/metrics.md")
	if err != nil {
		t.Fatal(err)
	}
	listed := regexp.MustCompile("(?m)^\\| `shunt_.*").FindAllString(string(manual), -1)
	slices.Sort(listed)
	if diff := cmp.Diff(listed, slices.Sorted(maps.Values(rows))); diff != "" || len(rows) == 0 {
		t.Errorf("-docs/reference/metrics.md +code:\n%s", diff)
	}
}

func TestFastPathMetricsAreAbsentRatherThanZero(t *testing.T) {
	unloaded := func() SwitchStatus { return SwitchStatus{} }
	if _, text := get(MetricsHandler(L2, "1", verdicts{}, NewSwitchMetrics(unloaded, nil)), "/metrics"); strings.Contains(text, "shunt_fastpath") {
		t.Errorf("without acceleration:\n%s", text)
	}
	_, text := get(MetricsHandler(L2, "1", verdicts{}, NewSwitchMetrics(unloaded, func() []MapFill { return nil })), "/metrics")
	if got := regexp.MustCompile(`(?m)^shunt_fastpath.*`).FindAllString(text, -1); !slices.Equal(got, []string{`shunt_fastpath_enabled{agent="l2"} 0`}) {
		t.Errorf("with programs that did not load: %q", got)
	}
}

func TestAStuckAgentStillAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := make(chan RoutingStatus)
		defer close(stuck)
		health := verdicts{alive: errors.New("stuck"), ready: errors.New("not ready")}
		handler := MetricsHandler(L3, "1", health, NewRoutingMetrics(func() RoutingStatus { return <-stuck }))
		for path, want := range map[string]string{"/healthz": "stuck\n", "/readyz": "not ready\n"} {
			if code, text := get(handler, path); code != http.StatusServiceUnavailable || text != want {
				t.Errorf("%s: %d %q", path, code, text)
			}
		}
		for range 2 * maxScrapes {
			if code, text := get(handler, "/metrics"); code != http.StatusOK || !strings.Contains(text, `shunt_alive{agent="l3"} 0`) {
				t.Fatalf("%d\n%s", code, text)
			}
		}
	})
}
