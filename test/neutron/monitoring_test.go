//go:build e2e

package neutron

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestRequestIDsAndCallMetrics(t *testing.T) {
	s := newSite(t)
	n := s.addNode(true, shuntL2, shuntL3)
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addGroup()
	s.addRouter(network)
	a := s.boot(n, network, group)
	// A fetch that is under way could bring the floating IP ahead of the message that announces it.
	s.awaitSync(n, shuntL3)

	rule := rules.Create(s.Context(), s.api, rules.CreateOpts{
		SecGroupID: group, Direction: rules.DirIngress, EtherType: rules.EtherType4,
		Protocol: rules.ProtocolTCP, PortRangeMin: 22, PortRangeMax: 22,
	})
	s.Must(rule.Err)
	s.awaitLogged(n.running[shuntL2], "the change is in force", rule.Header)

	floating := floatingips.Create(s.Context(), s.api, floatingips.CreateOpts{FloatingNetworkID: s.externalNetwork().id, PortID: a.id})
	s.Must(floating.Err)
	s.awaitLogged(n.running[shuntL3], "the router is updated", floating.Header)

	client := http.Client{Transport: &http.Transport{DialContext: n.Dial, DisableKeepAlives: true}, Timeout: patience}
	for address, method := range map[string]string{model.DefaultL2MetricsAddress: "bulk_pull", model.DefaultL3MetricsAddress: "sync_routers"} {
		response, err := client.Get("http://" + address + "/metrics")
		s.Must(err)
		metrics := labtest.Value(io.ReadAll(response.Body))(s)
		s.Must(response.Body.Close())
		for _, series := range []string{
			`shunt_broker_connected\{.*\} 1`,
			`shunt_rpc_duration_seconds_count\{.*method="` + method + `"\} [1-9]`,
			`shunt_rpc_failures_total\{.*method="` + method + `",reason="exception"\} 0`,
		} {
			if !regexp.MustCompile(series).Match(metrics) {
				t.Errorf("%s has no %s:\n%s", address, series, metrics)
			}
		}
	}
}

// awaitLogged waits for a line with the message and with the id of the request that has this response.
func (s site) awaitLogged(agent *lab.Process, message string, response http.Header) {
	s.Helper()
	id := response.Get("X-OpenStack-Request-ID")
	if id == "" {
		s.Fatal("the response has no request id")
	}
	line := regexp.MustCompile(`msg="` + message + `".* request_id=\S*` + id)
	s.AwaitThat(agent.String()+" has logged "+line.String(), func() error { return labtest.Equal(line.MatchString(agent.Log()), true) })
}
