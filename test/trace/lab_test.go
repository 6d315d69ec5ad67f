//go:build e2e

// Package trace compares what shunt trace says with what becomes of real packets.
package trace

import (
	_ "embed"
	"encoding/json"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

//go:embed testdata/topology.yaml
var topology string

// result is trace's JSON, spelt out here so that a renamed field fails the test.
type result struct {
	Packet   packet
	Verdict  string
	Warnings []string
	Steps    []struct {
		Stage, Detail, Rule, Port string
		Group                     string `json:"security_group"`
		RemoteGroup               string `json:"remote_group"`
		Translated                *packet
		Peers                     []netip.Addr
	}
	Next struct {
		Host, Command string
		Peers         []netip.Addr
	}
	FastPath struct {
		Accelerated, Leased, Unknown bool
		Reason                       string
	}
}

// path gives the stages, each with the rule and the remote group that it names.
func (r result) path() string {
	var words []string
	for _, step := range r.Steps {
		// Whether the next hop's MAC is known depends on earlier traffic.
		if step.Stage != "source" && step.Stage != "next-hop" {
			words = append(words, strings.TrimRight(strings.Join([]string{step.Stage, step.Group, step.Rule, step.RemoteGroup}, ":"), ":"))
		}
	}
	return strings.Join(words, " ")
}

// leaving returns the packet after all NAT.
func (r result) leaving() packet {
	p := r.Packet
	for _, step := range r.Steps {
		if step.Translated != nil {
			p = *step.Translated
		}
	}
	return p
}

// tracer is a cluster in which every host notes the packets that reach it.
type tracer struct {
	*lab.Cluster
	node    *lab.Member
	hosts   map[string]*lab.Namespace
	inboxes map[string]*inbox
}

func newTracer(t *testing.T) *tracer {
	cluster := labtest.Deploy(t, topology, lab.Options{Accelerate: true, L2Population: true, Lease: 5 * time.Second})
	c := &tracer{cluster, cluster.Member("node1"), map[string]*lab.Namespace{"outside": cluster.Outside}, map[string]*inbox{}}
	for _, port := range c.Topology.Ports {
		c.hosts[port.Name] = c.VM(port.Name).Namespace
	}
	var err error
	c.hosts["edge"], err = c.node.OpenNamespace("qrouter-edge")
	labtest.Must(t, err)
	for name, ns := range c.hosts {
		c.inboxes[name] = newInbox(t, ns)
	}
	for name, address := range map[string]string{"client": "10.1.0.98/24", "open": "10.1.0.99/24", "outside": "198.51.100.1/32"} {
		labtest.Must(t, c.hosts[name].AddAddress(lab.GuestNIC, netip.MustParsePrefix(address)))
	}
	labtest.For(t).Await(func() error { return c.AwaitFastPath(t.Context(), true) })
	return c
}

// traceOn also checks the exit status.
func traceOn(t *testing.T, node *lab.Member, args ...string) (r result) {
	t.Helper()
	out, err := node.Shunt(t.Context(), append([]string{"trace", "--json"}, args...)...)
	if jsonErr := json.Unmarshal([]byte(out), &r); jsonErr != nil {
		t.Fatalf("%v: %v", jsonErr, err)
	}
	if passes := r.Verdict == "delivered" || r.Verdict == "forwarded"; passes != (err == nil) {
		t.Fatalf("the verdict is %s, but the command ended with %v", r.Verdict, err)
	}
	return r
}

func (c *tracer) hits(t *testing.T) uint64 {
	status, err := c.node.SwitchStatus(t.Context())
	labtest.Must(t, err)
	return status.FastPath.Hits
}
