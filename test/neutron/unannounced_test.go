//go:build e2e && soak

package neutron

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/lab"
	"shunt/lab/labtest"
)

// A change that is written straight into the database is one whose server has died before announcing it.
func TestSoakUnannouncedChangesTakeEffect(t *testing.T) {
	const bound, crowd = 15 * time.Minute, 110
	s := newSite(t)
	n := s.addNode(true, shuntL2, shuntL3)
	network := s.addNetwork(false, "10.1.0.0/24")
	s.addRouter(network)
	byRule, byGroup, large, open := s.addGroup(), s.addGroup(), s.addGroup(), s.addOpenGroup()
	s.allow(byRule, rules.CreateOpts{})
	s.allow(byGroup, rules.CreateOpts{RemoteGroupID: large})
	for range crowd / 10 {
		batch := slices.Repeat([]fields{{"network_id": network.id, "security_groups": []string{large}}}, 10)
		s.request(http.MethodPost, "ports", fields{"ports": batch}, nil)
	}
	client, exposed := s.boot(n, network, large, open), s.boot(n, network, open)
	// A member on another node is known only through its group.
	member := s.boot(s.addNode(true, shuntL2), network, large)
	floating := s.addFloatingIP(exposed.id)
	connections := map[string]*labtest.Probe{
		"rule":        s.talk(client, s.boot(n, network, byRule)),
		"member":      s.talk(member, s.boot(n, network, byGroup)),
		"floating IP": s.reach(s.Outside, probeAddress(floating.ip), exposed.id, lab.OutsideAddress.Addr()),
	}
	labtest.Value(s.controller.SQL(s.Context(), fmt.Sprintf(`delete from securitygrouprules where security_group_id = '%s' and direction = 'ingress';
		delete from securitygroupportbindings where port_id = '%s';
		update floatingips set fixed_port_id = null, fixed_ip_address = null, router_id = null where id = '%s'`,
		byRule, member.id, floating.id)))(s)

	start := time.Now()
	for pace := time.Tick(5 * time.Second); len(connections) > 0; <-pace {
		for what, c := range connections {
			if c.ExchangeWithin(5*silence) != nil {
				s.Logf("the %s is revoked after %v", what, time.Since(start).Round(time.Second))
				delete(connections, what)
			} else if time.Since(start) > bound {
				s.Fatalf("the %s is still in force after %v", what, bound)
			}
		}
	}
	s.talk(exposed, client)
}
