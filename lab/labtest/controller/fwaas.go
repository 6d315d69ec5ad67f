//go:build fwaas

package controller

// Only a suite that asks for it gets the plugin: older releases lack it, and it puts every VM's port into a group.
func init() {
	Plugins = append(Plugins, Plugin{
		Name:     "firewall_v2",
		Provider: "FIREWALL_V2:fwaas_db:neutron_fwaas.services.firewall.service_drivers.agents.agents.FirewallAgentDriver:default",
	})
}
