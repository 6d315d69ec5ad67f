//go:build e2e

package neutron

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	networkLogPath = lab.StateDir + "/network.log"
	withNetworkLog = "[agent]\nextensions = log\n[network_log]\nlocal_output_log_base = " + networkLogPath + "\n"
)

// audit is a node with a client, and a server whose group allows probes.
type audit struct {
	site
	node           *node
	client, server *vm
	group          string
}

func (s site) newAudit(agent program) audit {
	a := audit{site: s, node: s.addNodeWith(withNetworkLog+"[ovs]\novsdb_timeout = 60\n", agent), group: s.addGroup()}
	s.allow(a.group, rules.CreateOpts{Protocol: rules.ProtocolTCP, PortRangeMin: probePort, PortRangeMax: probePort})
	network := s.addNetwork(false, "10.1.0.0/24")
	a.client, a.server = s.boot(a.node, network, s.addGroup()), s.boot(a.node, network, a.group)
	return a
}

// addLog returns the id of a log that lasts until it is deleted or the test ends.
func (a audit) addLog(log fields) (id string, remove func()) {
	a.Helper()
	log["resource_type"] = "security_group"
	id = a.post("log/logs", "log", log)
	removed := false
	remove = func() {
		if !removed {
			removed = true
			// The test's context has ended by the time of its clean-up.
			response, err := a.api.Delete(a.Deadline(), a.api.ServiceURL("log/logs/"+id), nil)
			a.Must(err)
			a.Must(response.Body.Close())
		}
	}
	a.Cleanup(remove)
	return id, remove
}

func (a audit) records() string {
	a.Helper()
	return string(labtest.Value(os.ReadFile(a.node.Path(networkLogPath)))(a))
}

// knock tries the port of the server that no rule allows.
func (a audit) knock() {
	a.Helper()
	a.expectBlocked(a.client.Namespace, netip.AddrPortFrom(a.server.ip, probePort+1))
}

// record returns the pattern of a whole line, as the stock agent writes it for a SYN from the client to the server.
func (a audit) record(action, log string, at *vm, sourcePort string, port int) *regexp.Regexp {
	return regexp.MustCompile(fmt.Sprintf(`(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \d+ INFO `+
		`neutron.services.logapi.drivers.openvswitch.ovs_firewall_log \[(?:-|[^]]*req-[^]]*)\] action=%s project_id=\S+ log_resource_ids=\['%s'\] vm_port=%s `+
		`pkt=ethernet\(dst='%s',ethertype=2048,src='%s'\), `+
		`ipv4\(csum=\d+,dst='%s',flags=2,header_length=5,identification=\d+,offset=0,option=None,proto=6,src='%s',tos=0,total_length=60,ttl=64,version=4\), `+
		`tcp\(ack=0,bits=2,csum=\d+,dst_port=%d,offset=10,option=\[TCPOptionMaximumSegmentSize\(kind=2,length=4,max_seg_size=\d+\), `+
		`TCPOptionSACKPermitted\(kind=4,length=2\), TCPOptionTimestamps\(kind=8,length=10,ts_ecr=0,ts_val=\d+\), TCPOptionNoOperation\(kind=1,length=1\), `+
		`TCPOptionWindowScale\(kind=3,length=3,shift_cnt=\d+\)\],seq=\d+,src_port=%s,urgent=0,window_size=\d+\)$`,
		action, log, at.id, a.server.MAC, a.client.MAC, a.server.ip, a.client.ip, port, sourcePort))
}

// awaitRecord makes traffic until the log has a record.
func (a audit) awaitRecord(record *regexp.Regexp, traffic func()) {
	a.Helper()
	a.Await(func() error {
		if record.MatchString(a.records()) {
			return nil
		}
		traffic()
		return labtest.Matches(a.records(), record.String())
	})
}

// logsBothVerdicts holds for the stock agent too.
func (a audit) logsBothVerdicts() (log string, remove func()) {
	a.Helper()
	log, remove = a.addLog(fields{"resource_id": a.group, "event": "ALL"})
	a.awaitRecord(a.record("ACCEPT", log, a.server, `\d+`, probePort), func() { a.talk(a.client, a.server) })
	a.awaitRecord(a.record("DROP", log, a.server, `\d+`, probePort+1), a.knock)
	return log, remove
}

func (a audit) status() admin.SwitchStatus {
	a.Helper()
	return labtest.Value(a.node.SwitchStatus(a.Deadline()))(a)
}

func (a audit) awaitLoggedPorts(count int) {
	a.Helper()
	a.Await(func() error {
		status := a.status()
		return labtest.Equal(fmt.Sprint(status.NetworkLog.Ports, status.Sync.InSync), fmt.Sprint(count, true))
	})
}

// explains has shunt watch and status tell of a connection and of a drop, and checks that the log has that connection.
func (a audit) explains(log string, opens bool) {
	a.Helper()
	watch := a.Watch(a.node.Host, "--port", a.server.ip.String())
	defer watch.Kill()
	var source uint16
	a.Await(func() error {
		connection := a.talk(a.client, a.server)
		a.Must(connection.Exchange())
		source = connection.Source.Port()
		e := watch.Await("the connection", func(e admin.Event) bool { return e.SourcePort == source })
		a.Must(labtest.Equal(fmt.Sprintln(e.Verdict, e.Group, e.GroupName, e.Rule != ""), fmt.Sprintln(admin.Allowed, a.group, "test", true)))
		return labtest.Equal(e.Fast, opens)
	})
	a.awaitRecord(a.record("ACCEPT", log, a.server, fmt.Sprint(source), probePort), func() {})
	a.knock()
	watch.Await("the drop", func(e admin.Event) bool { return e.DestinationPort == probePort+1 && e.Reason == model.DropNoRule })
	a.Await(func() error {
		port := labtest.Value(admin.FindPort(a.status().Ports, a.server.id))(a)
		return labtest.Equal(port.Drops[model.DropNoRule] > 0, true)
	})
}

// withAndWithoutAcceleration begins with shuntL2. The second agent has to find the log by itself.
func (a audit) withAndWithoutAcceleration() (log string, remove func()) {
	log, remove = a.logsBothVerdicts()
	a.awaitHits(a.node, a.talk(a.client, a.server).Exchange)
	a.explains(log, a.Datapath == model.KernelDatapath)
	a.swap(a.node, shuntL2, shuntL2.unaccelerated())
	a.explains(log, false)
	return log, remove
}

func TestSecurityGroupLog(t *testing.T) {
	a := newSite(t).newAudit(shuntL2)
	log, remove := a.withAndWithoutAcceleration()

	a.request(http.MethodPut, "log/logs/"+log, fields{"log": fields{"enabled": false}}, nil)
	a.awaitLoggedPorts(0)
	unlogged := a.talk(a.client, a.server).Source.Port()
	a.request(http.MethodPut, "log/logs/"+log, fields{"log": fields{"enabled": true}}, nil)
	a.awaitLoggedPorts(1)
	remove()
	a.awaitLoggedPorts(0)

	log, remove = a.addLog(fields{"target_id": a.client.id, "event": "ACCEPT"})
	a.awaitRecord(a.record("ACCEPT", log, a.client, `\d+`, probePort), func() { a.talk(a.client, a.server) })
	a.awaitLoggedPorts(1)
	remove()
	a.awaitLoggedPorts(0)
	if record := a.record("ACCEPT", ".*", a.server, fmt.Sprint(unlogged), probePort).FindString(a.records()); record != "" {
		t.Errorf("a log that was disabled has recorded %s", record)
	}

	a.addLog(fields{"project_id": "another", "event": "ALL"})
	log, _ = a.addLog(fields{"event": "DROP"})
	a.awaitRecord(a.record("DROP", log, a.server, `\d+`, probePort+1), a.knock)
	a.awaitLoggedPorts(2)
}
