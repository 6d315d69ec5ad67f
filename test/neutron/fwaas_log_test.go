//go:build e2e && stock && fwaas

package neutron

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestFirewallLogsFollowTheServer(t *testing.T) {
	s := newSite(t)
	n := s.addNode(true, shuntL2, shuntL3.with(withRouterFirewalls+"[agent]\nextensions = fwaas_v2,fwaas_v2_log\n"+withRouterLog))
	inside := s.addNetwork(false, "10.1.0.0/24")
	router := s.addRouter(inside)
	s.schedule(&project{id: model.RouterID(router.ID)}, n)
	v := s.boot(n, inside, s.addOpenGroup())
	s.serve(s.Outside, outsideName)
	port := s.interfacesOf(router.ID, inside)[0]
	allow := model.FirewallRule{Action: model.FirewallAllow, Family: model.IPv4, Protocol: model.TCP, DestinationPorts: &model.PortRange{Min: probePort, Max: probePort}}
	group := s.addFirewallGroup(nil, []model.FirewallRule{allow}, port)
	s.awaitFirewallStatus(group.id, model.FirewallActive)

	byGroup := s.createIn("log/logs", "log", fields{"resource_type": "firewall_group", "resource_id": group.id, "event": "ACCEPT"})
	byPort := s.createIn("log/logs", "log", fields{"resource_type": "firewall_group", "target_id": port, "event": "DROP"})
	for action, log := range map[string]struct {
		id   string
		port uint16
	}{"ACCEPT": {byGroup, probePort}, "DROP": {byPort, probePort + 1}} {
		s.awaitRecord(n, fmt.Sprintf(`action=%s, project_id=\S+, log_resource_ids=\['%s'\], port=%s, pkt=.*dst_port=%d,`, action, log.id, port, log.port), func() {
			_, _ = s.dial(v.Namespace, netip.AddrPortFrom(lab.OutsideAddress.Addr(), log.port)) // The record shows what has become of it.
		})
	}

	s.request(http.MethodPut, "log/logs/"+byGroup, fields{"log": fields{"enabled": false}}, nil)
	s.request(http.MethodDelete, "log/logs/"+byPort, nil, nil)
	s.AwaitThat("nothing is logged", func() error {
		rules := s.Command(n.Namespace, "ip", "netns", "exec", model.RouterID(router.ID).Namespace(), "iptables-save")
		return labtest.Equal(strings.Count(rules, "NFLOG"), 0)
	})
}
