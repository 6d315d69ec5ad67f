//go:build e2e && (stock || guest)

package neutron

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	withVPN = `[agent]
extensions = vpnaas
[vpnagent]
vpn_device_driver = neutron_vpnaas.services.vpn.device_drivers.strongswan_ipsec.StrongSwanDriver
`
	vpnKey = "open \"sesame\" #"

	// Debian ships no rootwrap filters for the stock driver's commands.
	vpnRootwrap = lab.StateDir + "/rootwrap.conf"
	vpnFilters  = `[Filters]
ipsec: CommandFilter, ipsec, root
wrapper: CommandFilter, neutron-vpn-netns-wrapper, root
cp: CommandFilter, cp, root
rm: CommandFilter, rm, root
`
)

var (
	shuntVPN = shuntL3.with(withVPN + "[DEFAULT]\ndebug = true\n[ipsec]\nipsec_status_check_interval = 4\n")
	// Each of the stock agent's looks at a tunnel starts several Python programs.
	stockVPN = stockL3.with(withVPN + "[ipsec]\nipsec_status_check_interval = 3600\n[agent]\n" +
		"root_helper = sudo neutron-rootwrap " + vpnRootwrap + "\nroot_helper_daemon = sudo neutron-rootwrap-daemon " + vpnRootwrap + "\n")
)

// vpnEnd is a router with one network, on a node of its own.
type vpnEnd struct {
	*node
	*project
	gateway, service, connection string
}

// addVPNPair returns two ends of a tunnel. The first runs Shunt, and waits for the second, which runs the stock agent.
func (s site) addVPNPair(ikeVersion string) (ours, theirs *vpnEnd) {
	s.Helper()
	ours, theirs = s.addVPNEnd("10.1.0.0/24", shuntL2), s.addVPNEnd("10.2.0.0/24", shuntL2.unaccelerated())
	s.addVPNConnection(theirs, ours, ikeVersion, "bi-directional")
	s.Must(theirs.WriteFile(lab.StateDir+"/filters/vpnaas.filters", vpnFilters))
	s.Must(theirs.WriteFile(vpnRootwrap, "[DEFAULT]\nfilters_path = /etc/neutron/rootwrap.d,"+lab.StateDir+"/filters\nexec_dirs = /sbin,/usr/sbin,/bin,/usr/bin\n"))
	s.start(theirs.node, stockVPN)

	s.start(ours.node, shuntVPN)
	s.awaitAlive(ours.node, shuntVPN)
	s.schedule(ours.project, ours.node)
	s.Await(func() error { return labtest.Equal(ours.hasNamespace(ours.id.Namespace()), true) })
	s.awaitSync(ours.node, shuntVPN)
	// Shunt has the router, and so learns of the connection only from the plugin's notice.
	s.addVPNConnection(ours, theirs, ikeVersion, "response-only")
	s.awaitVPNStatus(ours, model.VPNActive, model.VPNDown)

	s.awaitAlive(theirs.node, stockVPN)
	s.schedule(theirs.project, theirs.node)
	return ours, theirs
}

func (s site) addVPNEnd(subnet string, l2 program) *vpnEnd {
	s.Helper()
	end := &vpnEnd{node: s.addNodeWith("[ovs]\novsdb_timeout = 60\n", l2), project: &project{first: s.addNetwork(false, subnet)}}
	router := s.addRouter(end.first)
	end.id, end.gateway = model.RouterID(router.ID), router.GatewayInfo.ExternalFixedIPs[0].IPAddress
	end.service = s.createVPNObject("vpnservice", "vpnservices", fields{"router_id": router.ID})
	return end
}

func (s site) createVPNObject(kind, collection string, object fields) string {
	s.Helper()
	object["project_id"] = "vpn"
	var reply map[string]struct{ ID string }
	s.request(http.MethodPost, "vpn/"+collection, fields{kind: object}, &reply)
	return reply[kind].ID
}

func (s site) addVPNConnection(from, to *vpnEnd, ikeVersion, initiator string) {
	s.Helper()
	group := func(kind, endpoint string) string {
		return s.createVPNObject("endpoint_group", "endpoint-groups", fields{"type": kind, "endpoints": []string{endpoint}})
	}
	from.connection = s.createVPNObject("ipsec_site_connection", "ipsec-site-connections", fields{
		"vpnservice_id": from.service, "peer_address": to.gateway, "psk": vpnKey, "initiator": initiator,
		"local_id": string(from.id) + ".example", "peer_id": string(to.id) + ".example",
		"local_ep_group_id": group("subnet", from.first.subnets[0]), "peer_ep_group_id": group("cidr", to.first.prefix.String()),
		"ikepolicy_id":   s.createVPNObject("ikepolicy", "ikepolicies", fields{"ike_version": ikeVersion, "auth_algorithm": "sha256", "pfs": "group14"}),
		"ipsecpolicy_id": s.createVPNObject("ipsecpolicy", "ipsecpolicies", fields{"auth_algorithm": "sha256", "pfs": "group14"}),
	})
}

func (s site) updateVPNConnection(end *vpnEnd, change fields) {
	s.Helper()
	s.request(http.MethodPut, "vpn/ipsec-site-connections/"+end.connection, fields{"ipsec_site_connection": change}, nil)
}

func (s site) awaitVPNStatus(end *vpnEnd, service, connection model.VPNStatus) {
	s.Helper()
	s.AwaitThat("the API has the statuses of "+end.Name, func() error {
		var reply struct {
			Service    struct{ Status model.VPNStatus } `json:"vpnservice"`
			Connection struct{ Status model.VPNStatus } `json:"ipsec_site_connection"`
		}
		s.request(http.MethodGet, "vpn/vpnservices/"+end.service, nil, &reply)
		s.request(http.MethodGet, "vpn/ipsec-site-connections/"+end.connection, nil, &reply)
		return labtest.Equal(fmt.Sprint(reply.Service.Status, " ", reply.Connection.Status), fmt.Sprint(service, " ", connection))
	})
}

func (e *vpnEnd) vpnDir() string { return lab.StateDir + "/ipsec/" + string(e.id) }

var associationKeys = regexp.MustCompile(`SPIs: \w+_i\*? \w+_[ro]`)

// awaitAssociations waits for the end's IKE association, and returns charon's process and the SPIs of all that it has.
func (s site) awaitAssociations(end *vpnEnd) (description string) {
	s.Helper()
	s.AwaitThat(end.Name+" has an IKE association", func() error {
		text, _ := s.Try(end.Namespace, "sh", "-c", `cat $0 && nsenter --mount --target $(cat $0) ipsec statusall`, end.vpnDir()+"/var/run/charon.pid")
		pid, _, _ := strings.Cut(text, "\n")
		description = fmt.Sprint(pid, associationKeys.FindAllString(text, -1))
		return labtest.Contains(text, "ESTABLISHED")
	})
	return description
}
