package admin

import "shunt/agent/model"

var (
	routersByState     = gaugeReading("shunt_routers", "Routers on the node, by their state in `shunt status`.", "state")
	acceleratedRouters = gaugeReading("shunt_accelerated_routers", "Routers that the fast path serves.")
	floatingIPs        = gaugeReading("shunt_floating_ips", "Floating IPs on the node's routers.")
	haRouters          = gaugeReading("shunt_ha_routers", "HA routers in whose election the node has a part, by its state.", "state")
)

var routerStates = []RouterState{RouterWaiting, RouterRefused, RouterFailed, RouterUp}

// RoutingMetrics is the Collector of the L3 agent's metrics.
type RoutingMetrics struct{ loopMetrics }

// NewRoutingMetrics returns metrics that call status at each scrape.
func NewRoutingMetrics(status func() RoutingStatus) *RoutingMetrics {
	m := &RoutingMetrics{newLoopMetrics()}
	readStatus := patiently(status)
	readings := []reading{sourceConnected, inSync, routersByState, acceleratedRouters, floatingIPs, haRouters, logRecords}
	m.registry.MustRegister(&reader{readings, func(s scrape) {
		if status, ok := readStatus(); ok {
			s.putStatus(status.Status)
			s.putRouters(status.Routers)
			s.putNetworkLog(status.NetworkLog)
		}
	}})
	return m
}

func (s scrape) putRouters(routers []Router) {
	counts, accelerated, addresses := map[RouterState]float64{}, 0.0, 0
	elected := map[model.HAState]float64{}
	for _, router := range routers {
		elected[router.HAState]++
		counts[router.State]++
		accelerated += oneIf(router.Accelerated)
		addresses += router.FloatingIPs
	}
	for _, state := range routerStates {
		s.put(routersByState, counts[state], string(state))
	}
	for _, state := range []model.HAState{model.HAPrimary, model.HABackup} {
		s.put(haRouters, elected[state], string(state))
	}
	s.put(acceleratedRouters, accelerated)
	s.put(floatingIPs, float64(addresses))
}
