//go:build e2e

package neutron

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"unicode"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// unruly would clear a terminal, forge a line of the log and reverse what follows it.
const unruly model.Name = "a\x1b[2J\nlevel=ERROR \u009bH\u202eb"

// onCall is a node as an operator on call sees it.
type onCall struct {
	site
	node           *node
	l2, l3         program
	client, server *vm
	// closed has a group that lets nothing in.
	closed  *vm
	network *network
	group   string
	router  model.RouterID
	// floating is the server's.
	floating netip.Addr
}

func TestOperatorsView(t *testing.T) { testOperatorsView(newSite(t), "") }

func testOperatorsView(s site, options string) {
	w := onCall{site: s, l2: shuntL2, l3: shuntL3}
	w.node = s.addNodeWith(options, w.l2, w.l3)
	network := s.addNetwork(false, "10.1.0.0/24")
	w.network, w.group, w.router = network, s.addOpenGroup(), model.RouterID(s.addRouter(network).ID)
	w.client, w.server = s.boot(w.node, network, w.group), s.boot(w.node, network, w.group)
	w.closed, w.floating = s.boot(w.node, network, s.addGroup()), s.addFloatingIP(w.server.id).ip
	w.step("names", onCall.testNames)
	w.step("fleet", onCall.testFleet)
	w.step("top", onCall.testTop)
	w.step("trace", onCall.testTrace)

	s.swap(w.node, w.l2, w.l2.unaccelerated())
	s.swap(w.node, w.l3, w.l3.unaccelerated())
	w.l2, w.l3 = w.l2.unaccelerated(), w.l3.unaccelerated()
	w.step("names after a restart without acceleration", onCall.expectNames)
	w.step("fleet without acceleration", onCall.testFleet)
	w.step("top without acceleration", onCall.testTop)
	w.step("trace without acceleration", onCall.testTrace)
	w.step("status says what it waits for", onCall.testWaiting)
}

func (w onCall) step(name string, test func(onCall)) {
	w.run(name, func(s site) {
		w.site = s
		test(w)
	})
}

// shunt runs a command on the node, and checks that what it prints is only text.
func (w onCall) shunt(args ...string) (string, error) {
	w.Helper()
	out, err := w.node.Run(w.Context(), append([]string{labtest.Binary(w)}, args...)...)
	w.expectOnlyText(out)
	return out, err
}

func (w onCall) expectOnlyText(text string) {
	w.Helper()
	if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && r != '\t' && !unicode.IsPrint(r) }) || strings.Contains(text, "\nlevel=ERROR ") {
		w.Errorf("a name has got out: %q", text)
	}
}

func (w onCall) rename(kind, id string, name model.Name) {
	w.Helper()
	w.request(http.MethodPut, strings.ReplaceAll(kind, "_", "-")+"s/"+id, fields{kind: fields{"name": name}}, nil)
}

func (w onCall) testNames() {
	talk := w.talk(w.client, w.server)
	w.awaitHits(w.node, talk.Exchange)
	w.rename("network", w.network.id, "blue")
	w.rename("security_group", w.group, "wide open")
	w.rename("router", string(w.router), unruly)
	w.rename("port", w.client.id, "client")
	w.rename("port", w.server.id, unruly)
	w.expectNames()

	w.Await(func() error {
		w.Must(talk.Exchange())
		out, err := w.shunt("flows", "--port", unruly.String())
		return errors.Join(err, labtest.Contains(out, "client  "), labtest.Contains(out, unruly.String()))
	})
	w.Must(labtest.Contains(labtest.Value(w.shunt("fastpath", "off", "--port", "client"))(w), w.client.id+" (client) takes OVS"))
	labtest.Value(w.shunt("fastpath", "on"))(w)
}

func (w onCall) expectNames() {
	w.Await(func() error {
		out, err := w.shunt("status")
		rows := strings.Join(strings.Fields(out), " ")
		return errors.Join(err,
			labtest.Contains(rows, fmt.Sprintf("%s client %s %s up blue ", w.client.id, w.client.ip, model.PortID(w.client.id).TapDevice())),
			labtest.Contains(rows, fmt.Sprintf("%s %s %s ", w.server.id, unruly, w.server.ip)),
			labtest.Contains(rows, fmt.Sprintf("%s %s up ", w.router, unruly)))
	})
	var status struct {
		Ports []struct{ ID, Name string }
		L3    struct{ Routers []struct{ Name string } }
	}
	w.Must(json.Unmarshal([]byte(labtest.Value(w.shunt("status", "--json"))(w)), &status))
	for _, port := range status.Ports {
		if port.ID == w.server.id {
			w.Must(labtest.Equal(port.Name, string(unruly)))
		}
	}
	w.Must(labtest.Equal(status.L3.Routers[0].Name, string(unruly)))
	for _, process := range w.node.running {
		w.expectOnlyText(process.Log())
	}
}

func (w onCall) testFleet() {
	var built struct{ Version string }
	w.Must(json.Unmarshal([]byte(labtest.Value(w.shunt("version", "--json"))(w)), &built))
	var talk *labtest.Probe
	w.Await(func() (err error) {
		talk, err = w.dial(w.Outside, probeAddress(w.floating))
		return err
	})
	w.Await(func() (behind error) {
		for range 50 {
			w.Must(talk.Exchange())
		}
		listed := w.listAgents(w.Context(), agents.ListOpts{Host: w.node.Name})
		for _, agent := range listed {
			told, _ := agent.Configurations["shunt"].(fields)
			share, given := told["fast_share"].(float64)
			if fast := w.l2.accelerate; told["version"] != built.Version || told["accelerated"] != fast || !given || fast && share < 0.5 || !fast && share != 0 {
				behind = fmt.Errorf("%s reports %v", agent.Binary, told)
			}
		}
		return errors.Join(behind, labtest.Equal(len(listed), 2))
	})
}

// testWaiting plugs a port while the node cannot ask about it.
func (w onCall) testWaiting() {
	port := w.createPort(w.node, w.network, ports.CreateOpts{SecurityGroups: &[]string{w.addGroup()}})
	w.Must(w.node.Netlink.LinkSetDown(labtest.Value(w.node.Link(lab.ManagementNIC))(w)))
	w.plug(w.node, w.network, port)
	w.Await(func() error {
		out, _ := w.shunt("status") // It fails once the agents have missed the broker.
		return labtest.Contains(out, "NOT IN SYNC", "Waiting for", "the source to answer for port "+port.ID)
	})
	w.Must(w.node.SetLinkUp(lab.ManagementNIC))
	w.awaitSync(w.node, w.l2)
	w.Must(labtest.Equal(len(labtest.Value(w.node.status(w.Context(), w.l2))(w).Sync.WaitingFor), 0))
}
