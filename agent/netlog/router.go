package netlog

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"

	"shunt/agent/frame"
	"shunt/agent/model"
)

// FirewallLogger is the name under which the stock agent writes a firewall group's records into a file. It has no driver
// for SNAT, so SNATLogger is the name of that extension.
const (
	FirewallLogger = "neutron_fwaas.services.logapi.agents.drivers.iptables.log"
	SNATLogger     = "neutron.agent.l3.extensions.snat_log"
)

// RouterLog writes the records of the L3 agent, under one limit for both kinds.
type RouterLog struct {
	*Writer[routerSender]
	firewall Output
}

// A routerSender has its own turn when records wait.
type routerSender struct {
	router   model.RouterID
	port     model.PortID
	accepted bool
}

// NewRouterLog returns a log that writes nothing before Run.
func NewRouterLog(settings model.NetworkLogSettings, snat, firewall Output, log *slog.Logger) *RouterLog {
	return &RouterLog{NewWriter[routerSender](settings, snat, log), firewall}
}

// Add never waits. It keeps the packet.
func (l *RouterLog) Add(at model.LogPoint, packet []byte) {
	output := l.firewall
	if at.Port == "" {
		output = l.output
	}
	l.addFor(output, routerSender{at.Router, at.Port, at.Accepted}, func() string { return RouterMessage(at, frame.Parse(packet)) })
}

// RouterMessage returns the record of a packet. Unlike that of a security group it has commas between its fields, and
// none between the packet's headers.
func RouterMessage(at model.LogPoint, packet frame.Headers) string {
	place := "port=" + string(at.Port)
	if at.Port == "" {
		place = "router=" + string(at.Router)
	}
	return fmt.Sprintf("action=%s, project_id=%s, log_resource_ids=[%s], %s, pkt=%s",
		actionOf(at.Accepted), model.Name(cmp.Or(at.Logs[0].Project, "None")), idsOf(at.Logs), place, strings.Join(describe(packet), ""))
}
