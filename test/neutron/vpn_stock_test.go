//go:build e2e && stock

package neutron

import (
	"encoding/base64"
	"net/http"
	"os"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// This needs no ESP in the kernel, so it goes as far as IKE: an association of IKEv1 lasts without a tunnel.
// TestKernelVPNWithAStockRouter has the traffic.
func TestVPNTakeoverAndRollback(t *testing.T) {
	s := newSite(t)
	ours, theirs := s.addVPNPair("v1")
	before := s.awaitAssociations(theirs)
	config := func() string {
		text, _ := os.ReadFile(theirs.Path(theirs.vpnDir() + "/etc/ipsec.conf"))
		return string(text)
	}
	stockConfig := config()

	t.Log("Shunt takes over, and changes nothing of the daemon")
	options := lab.StateDir + "/check.ini"
	s.Must(theirs.WriteFile(options, withVPN))
	dryRun, _ := s.Try(theirs.Namespace, labtest.Binary(t), "check", "--agent", "l3-agent", "--diff",
		"--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath, "--config-file", options)
	s.Must(labtest.Contains(dryRun, "strongSwan is installed", "--dir out --pol none -j DROP"))
	if strings.Contains(dryRun, "daemon strongswan") || strings.Contains(dryRun, theirs.connection) || strings.Contains(dryRun, "--pol ipsec") {
		t.Errorf("the dry run would change the stock agent's VPN:\n%s", dryRun)
	}
	s.swap(theirs.node, stockVPN, shuntVPN)
	s.awaitVPNStatus(theirs, model.VPNActive, model.VPNDown)
	s.Must(labtest.Equal(s.awaitAssociations(theirs), before))
	s.Must(labtest.Equal(config(), stockConfig))

	t.Log("a connection that is down has no daemon, and one with a bad identity is an error")
	s.updateVPNConnection(theirs, fields{"admin_state_up": false})
	s.awaitVPNStatus(theirs, model.VPNDown, model.VPNDown)
	s.Must(labtest.Equal(config(), ""))
	s.updateVPNConnection(theirs, fields{"admin_state_up": true, "peer_id": "x\n    leftupdown=true"})
	s.awaitVPNStatus(theirs, model.VPNDown, model.VPNError)
	s.Must(labtest.Equal(config(), ""))
	s.updateVPNConnection(theirs, fields{"peer_id": string(ours.id) + ".example"})
	before = s.awaitAssociations(theirs)
	told := dryRun + theirs.running[shuntVPN].Log() + ours.running[shuntVPN].Log()
	if strings.Contains(told, "sesame") || strings.Contains(told, base64.StdEncoding.EncodeToString([]byte(vpnKey))) {
		t.Errorf("the key is in:\n%s", told)
	}

	t.Log("an identity that makes the plugin fail ends no tunnel, also across a restart")
	s.updateVPNConnection(theirs, fields{"peer_id": "a/b"})
	s.crash(theirs.node, shuntVPN)
	s.Must(labtest.Equal(s.awaitAssociations(theirs), before))
	s.updateVPNConnection(theirs, fields{"peer_id": string(ours.id) + ".example"})
	s.Await(func() error {
		return labtest.Equal(labtest.Value(theirs.RoutingStatus(t.Context()))(t).Routers[0].State, admin.RouterUp)
	})

	t.Log("the stock agent adopts the daemon that Shunt has started")
	labtest.Value(s.controller.SQL(t.Context(), "update vpnservices set status = 'ERROR' where id = '"+theirs.service+"'"))(t)
	s.swap(theirs.node, shuntVPN, stockVPN)
	s.Await(func() error {
		var reply struct {
			VPNService struct{ Status model.VPNStatus }
		}
		s.request(http.MethodGet, "vpn/vpnservices/"+theirs.service, nil, &reply)
		return labtest.Equal(reply.VPNService.Status, model.VPNActive)
	})
	s.Must(labtest.Equal(config(), stockConfig))
	s.Must(labtest.Equal(s.awaitAssociations(theirs), before))

	s.request(http.MethodDelete, "vpn/ipsec-site-connections/"+ours.connection, nil, nil)
	s.Await(func() error { return labtest.Equal(s.Command(ours.Namespace, "ls", lab.StateDir+"/ipsec"), "") })
}
