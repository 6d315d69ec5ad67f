package admin

var (
	networksByState = gaugeReading("shunt_dhcp_networks", "Networks that are scheduled to the node, by their state in `shunt status`.", "state")
	dhcpPorts       = gaugeReading("shunt_dhcp_ports", "Ports that the node's DHCP servers know.")
)

var networkStates = []NetworkState{NetworkWaiting, NetworkRefused, NetworkFailed, NetworkUnwired, NetworkUp}

// DHCPMetrics is the Collector of the DHCP agent's metrics.
type DHCPMetrics struct{ loopMetrics }

// NewDHCPMetrics returns metrics that call status at each scrape.
func NewDHCPMetrics(status func() DHCPStatus) *DHCPMetrics {
	m := &DHCPMetrics{newLoopMetrics()}
	readStatus := patiently(status)
	m.registry.MustRegister(&reader{[]reading{sourceConnected, inSync, networksByState, dhcpPorts}, func(s scrape) {
		status, ok := readStatus()
		if !ok {
			return
		}
		s.putStatus(status.Status)
		counts, ports := map[NetworkState]float64{}, 0
		for _, network := range status.Networks {
			counts[network.State]++
			ports += network.Ports
		}
		for _, state := range networkStates {
			s.put(networksByState, counts[state], string(state))
		}
		s.put(dhcpPorts, float64(ports))
	}})
	return m
}
