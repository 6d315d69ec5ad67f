//go:build e2e

package metrics

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const prometheusAddress = "127.0.0.1:9090"

const prometheusConfig = `global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs:
  - job_name: shunt
    static_configs:
      - targets: ["` + model.DefaultL2MetricsAddress + `", "` + model.DefaultL3MetricsAddress + `", "` + model.DefaultMeteringMetricsAddress + `"]
`

// needsServer matches the metrics that agents on a topology file lack. test/neutron checks their values.
var needsServer = regexp.MustCompile(`shunt_(rpc|broker|dhcp|metadata)_`)

func (s monitored) testDashboard(t *testing.T) {
	// A port has series for its drops from the first one on.
	guest := s.VM("a")
	labtest.Must(t, guest.AddAddress(lab.GuestNIC, netip.MustParsePrefix("10.1.0.99/32")))
	spoofing := labtest.Value(guest.ListenPacket("udp4", "10.1.0.99:0"))(t)
	defer spoofing.Close()
	labtest.Value(spoofing.WriteTo(nil, net.UDPAddrFromAddrPort(netip.MustParseAddrPort("10.1.0.12:9"))))(t)

	for _, query := range dashboardQueries(t) {
		expectKnownMetrics(t, query)
		await(t, func() error {
			err := s.prometheus.expectData(query)
			if errors.Is(err, errNoData) && needsServer.MatchString(query) {
				return nil
			}
			return err
		})
	}
	await(t, func() error { return s.prometheus.expectData(`absent(ALERTS{severity="critical"})`) })
}

// dashboardQueries returns the queries of every panel, with their variables filled in as Grafana would.
func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	type variable struct{ Name, Query, AllValue string }
	var dashboard struct {
		Templating struct{ List []variable }
		Panels     []struct {
			Title, Type string
			Targets     []struct{ Expr string }
		}
	}
	labtest.Must(t, json.Unmarshal([]byte(read(t, "../../packaging/grafana/shunt.json")), &dashboard))
	values := []string{"$__rate_interval", "10m"}
	for _, v := range dashboard.Templating.List {
		if m := regexp.MustCompile(`^label_values\((.+), (\w+)\)$`).FindStringSubmatch(v.Query); m != nil {
			queries = append(queries, fmt.Sprintf(`%s{%s!=""}`, m[1], m[2]))
			values = append(values, "$"+v.Name, v.AllValue)
		}
	}
	for _, panel := range dashboard.Panels {
		if panel.Type != "row" && len(panel.Targets) == 0 {
			t.Fatalf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer(values...).Replace(target.Expr))
		}
	}
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels")
	}
	return queries
}

type prometheus struct {
	process *lab.Process
	client  http.Client
}

// startPrometheus runs it on the node, where it reaches the agents' default addresses, until it has scraped them.
func startPrometheus(t *testing.T, node *lab.Member) *prometheus {
	t.Helper()
	const config = lab.StateDir + "/prometheus.yml"
	alerts, err := filepath.Abs(rulesDir + "/alerts.yml")
	labtest.Must(t, err)
	labtest.Must(t, node.WriteFile(config, fmt.Sprintf(prometheusConfig, alerts)))
	process, err := node.Start("prometheus", "prometheus", "--config.file", config,
		"--storage.tsdb.path", lab.StateDir+"/prometheus", "--web.listen-address", prometheusAddress)
	labtest.Must(t, err)
	p := &prometheus{process, http.Client{Transport: &http.Transport{DialContext: node.Dial, DisableKeepAlives: true}, Timeout: labtest.Patience}}
	await(t, func() error { return p.expectData("sum(shunt_ready) == 3") })
	return p
}

var errNoData = errors.New("no data")

// expectData fails unless the query yields a number.
func (p *prometheus) expectData(query string) error {
	if err := p.process.Exited(); err != nil {
		return err
	}
	response, err := p.client.PostForm("http://"+prometheusAddress+"/api/v1/query", url.Values{"query": {query}})
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Value [2]json.RawMessage }
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return err
	}
	if answer.Error != "" {
		return fmt.Errorf("%s: %s", query, answer.Error)
	}
	for _, series := range answer.Data.Result {
		if string(series.Value[1]) != `"NaN"` {
			return nil
		}
	}
	return fmt.Errorf("%s: %w", query, errNoData)
}
