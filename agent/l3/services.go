package l3

import (
	"shunt/agent/admin"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// describeServices counts what this node has of a router's services.
func describeServices(built *plan.Plan) (status admin.RouterServices) {
	if !built.Router.Distributed || built.SNAT != nil {
		status.ConntrackHelpers = len(built.Router.Services.Helpers)
	}
	status.NDPProxy = built.Router.Services.NDPProxy
	var logged set.Of[model.PortID]
	for _, ns := range built.Namespaces() {
		for _, device := range ns.Devices {
			status.Published = append(status.Published, device.Published...)
		}
		for _, point := range ns.Logged {
			status.SNATLogged = status.SNATLogged || point.Port == ""
			logged.Put(point.Port, point.Port != "")
		}
	}
	status.LoggedPorts = len(logged)
	return status
}
