package metering

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

const id = "6a4c1f0e-9b27-4c55-8f10-000000000001"

// ask returns what the source makes of an answer, and the arguments of its call.
func ask(t *testing.T, answer string, distributed bool) (_ []model.MeteredRouter, args string, err error) {
	t.Helper()
	settings := rpc.Settings{Broker: oslo.Config{TransportURL: "rabbit://broker.invalid/"}, ResponseTimeout: time.Minute}
	s, err := New(settings, model.MeteringSettings{Host: "node1"}, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	s.Exchange = func(_ context.Context, r oslo.Request, result any) error {
		args = fmt.Sprint(r.Args)
		return json.Unmarshal([]byte(strings.ReplaceAll(answer, "ID", id)), result)
	}
	routers, _, err := s.Routers(t.Context(), distributed)
	return routers, args, err
}

func TestRules(t *testing.T) {
	routers, _, err := ask(t, `[{"id": "ID", "gw_port_id": null, "_metering_labels": [{"id": "ID", "rules": [
		{"direction": "egress", "remote_ip_prefix": "10.1.0.7/24"},
		{"direction": "ingress", "remote_ip_prefix": "10.1.0.7", "excluded": true},
		{"direction": "ingress", "remote_ip_prefix": null, "source_ip_prefix": "192.0.2.0/24", "destination_ip_prefix": "10.0.0.0/8"},
		{"id": "a", "direction": "egress", "source_ip_prefix": "2001:db8::/32"},
		{"id": "b", "direction": "egress", "source_ip_prefix": "10.0.0.0/8 -j DROP"},
		{"id": "c", "direction": "sideways"}]}]}]`, false)
	if err != nil {
		t.Fatal(err)
	}
	const want = "[{egress 10.1.0.0/24 invalid Prefix false} {ingress invalid Prefix 10.1.0.7/32 true} {ingress 192.0.2.0/24 10.0.0.0/8 false}]"
	if got := fmt.Sprint(routers[0].Labels[0].Rules); got != want || len(routers[0].Warnings) != 3 {
		t.Errorf("got %s with %q", got, routers[0].Warnings)
	}
}

func TestOnlyANodeOfDistributedRoutersAsksForTheWholeCloud(t *testing.T) {
	for distributed, want := range map[bool]string{false: "map[host:node1]", true: "map[]"} {
		if routers, args, err := ask(t, "null", distributed); routers != nil || err != nil || args != want {
			t.Errorf("asked with %s, and got %v, %v", args, routers, err)
		}
	}
}

func TestIDsThatWouldReachARuleAreChecked(t *testing.T) {
	for _, answer := range []string{`[{"id": "../x"}]`, `[{"id": "ID", "gw_port_id": "a b"}]`, `[{"id": "ID", "_metering_labels": [{"id": "a\n-F"}]}]`} {
		if _, _, err := ask(t, answer, false); !strings.Contains(fmt.Sprint(err), "is not a UUID") {
			t.Errorf("%s: %v", answer, err)
		}
	}
}
