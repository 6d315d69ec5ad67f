package diagnose

import (
	"fmt"
	"path/filepath"

	"shunt/agent/admin"
)

// routerServices checks the extensions conntrack_helper, ndp_proxy, snat_log and fwaas_v2_log. What a router's plan
// leaves out of them is among its warnings.
func (c *checker) routerServices(routers []admin.Router) {
	var helpers, published, snat, ports int
	for _, r := range routers {
		helpers, published, ports = helpers+r.ConntrackHelpers, published+len(r.Published), ports+r.LoggedPorts
		if r.SNATLogged {
			snat++
		}
	}
	on := c.Router.Extensions
	if on.ConntrackHelpers || helpers > 0 {
		c.pass("helpers", fmt.Sprintf("the kernel has what %d of the routers' conntrack helpers need", helpers))
	}
	if on.NDPProxy && c.Topology == nil || published > 0 {
		c.pass("ndp proxy", fmt.Sprintf("the node would answer for %d of the addresses behind its routers", published))
	}
	if !on.Logs() && snat+ports == 0 {
		return
	}
	c.pass("network log", fmt.Sprintf("the SNAT of %d of the routers would be logged, and the firewall of %d of their interfaces", snat, ports))
	if log := c.Router.NetworkLog; log != nil && log.File != "" {
		c.writable("[network_log] local_output_log_base", filepath.Dir(log.File))
	}
	if on.SNATLog && c.Topology == nil && snat == 0 {
		c.warn("network log", "no router has a log of the type snat, and Neutron's own drivers do not offer that type",
			"see whether `openstack network loggable resources list` names it; without a driver on the server, snat_log logs nothing")
	}
}
