package diagnose

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/haproxy"
	"shunt/agent/l3/ext/radvd"
	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs"
	neutronl3 "shunt/agent/source/neutron/l3"
)

// routerNode checks the node for the L3 agent.
func (c *checker) routerNode(ctx context.Context, request Request) {
	settings := c.Router
	if c.FastPath.Enabled {
		c.pinPath()
	}
	c.writable("[shunt] run_dir", c.RunDir)
	c.writable("[DEFAULT] external_pids", settings.Daemons.PIDDir)
	c.writable("[DEFAULT] ra_confs", settings.Advertisements.ConfigDir)
	c.writable("[DEFAULT] state_path", settings.Metadata.ConfigDir)
	c.mounts()
	ready := c.routerPrograms(settings)
	c.integrationBridge(ctx, settings.OVS, "routers")
	if !c.mayDryRun("routers", ready) {
		return
	}
	var reading neutronl3.Reading
	outcome, err := request.Router(ctx, c.Settings, func(ctx context.Context, present []model.RouterID) (_ []*model.Router, err error) {
		if c.Topology != nil {
			reading.Routers = c.Topology.RoutersOn(c.Host)
		} else {
			reading, err = neutronl3.Read(ctx, c.server, settings, present)
		}
		return reading.Routers, err
	})
	if err != nil {
		c.fail("routers", "cannot work out what the agent would do: "+err.Error(), "remove this cause, and check again")
		return
	}
	c.haPrograms(settings.HA, outcome.Routers)
	c.routerFeatures(reading.Routers)
	c.vpn(ctx, reading.Routers)
	c.routerServices(outcome.Routers)
	c.routers(outcome.Routers)
	c.routerFirewalls(ctx, reading.Firewalled)
	for _, r := range reading.Routers {
		for _, subnet := range reading.Delegated[r.ID] {
			c.warn("routers", fmt.Sprintf("%s: subnet %s uses IPv6 prefix delegation, and Shunt neither asks for a prefix nor renews one", model.Label(r.ID, r.Name), subnet),
				"keep the stock L3 agent on this node, or replace the subnet with one that has a fixed prefix")
		}
	}
	c.addChanges(outcome.Changes)
}

// integrationBridge checks that an agent can plug its things in.
func (c *checker) integrationBridge(ctx context.Context, settings model.OVSSettings, things string) {
	db := ovs.NewReader(settings)
	defer db.Close()
	if !c.database(ctx, db, settings) {
		return
	}
	if _, exists := db.Bridge(settings.IntegrationBridge); exists {
		c.pass("ovs", things+" can be plugged into "+settings.IntegrationBridge)
	} else {
		c.warn("ovs", fmt.Sprintf("bridge %s does not exist; %s wait for it", settings.IntegrationBridge, things),
			"start the L2 agent, or correct [ovs] integration_bridge")
	}
}

func (c *checker) mounts() {
	const subject = "mounts"
	if err := mayWrite("/proc/sys/net/ipv4/ip_forward"); err != nil {
		c.fail(subject, "cannot write to /proc/sys/net: "+err.Error(), "mount /proc/sys read-write, as a privileged container has it")
	}
	if err := mayWrite(netns.Dir); err != nil {
		c.fail(subject, fmt.Sprintf("cannot write to %s: %v", netns.Dir, err), "mount the host's /run/netns read-write and shared")
		return
	}
	c.pass(subject, netns.Dir+" is writable")
}

// routerPrograms reports whether those that every router needs are there.
func (c *checker) routerPrograms(settings model.RouterSettings) bool {
	before := len(c.checkup.Findings)
	ready := true
	for _, name := range iptables.Programs(sysctl.Families()) {
		ready = c.program(SeverityError, name, "handles the routers' rules") && ready
	}
	if settings.Metadata.Enabled {
		c.program(SeverityError, string(haproxy.Service), "is each router's metadata proxy")
	}
	c.program(SeverityWarning, string(radvd.Service), "is needed by routers with IPv6 subnets")
	if len(c.checkup.Findings) == before {
		c.pass("programs", "all that routers need are installed")
	}
	return ready
}

// haPrograms takes a missing program for an error only if an HA router is known to need it.
func (c *checker) haPrograms(settings model.HASettings, routers []admin.Router) {
	severity := SeverityWarning
	if slices.ContainsFunc(routers, func(r admin.Router) bool { return r.HAState != "" }) {
		severity = SeverityError
		c.writable("[DEFAULT] ha_confs_path", settings.ConfigDir)
	}
	c.program(severity, string(plan.Keepalived), "is needed by HA routers")
	if settings.Conntrackd.Enabled {
		c.program(severity, string(plan.Conntrackd), "is needed by HA routers, with ha_conntrackd_enabled")
	}
}

func (c *checker) routers(routers []admin.Router) {
	var found dryRunFaults
	var slow grouped
	built, fast := 0, 0
	for _, r := range routers {
		switch id := r.Label(); r.State {
		case admin.RouterRefused:
			if strings.Contains(r.Error, neutronl3.ErrBoundElsewhere.Error()) {
				found.unread.add("not checked: "+r.Error, id)
			} else {
				found.refused.add(r.Error, id)
			}
		case admin.RouterFailed:
			found.failed.add(r.Error, id)
		default:
			if built++; r.Accelerated {
				fast++
			}
			if r.Reason != "" {
				slow.add(r.Reason, id)
			}
			for _, warning := range r.Warnings {
				found.partial.add(warning, id)
			}
		}
	}
	c.summarize("router", "built", "run with the L3 agent's privileges and mounts", built, len(routers), found)
	c.acceleration(fast, built, "routers", slow.lines())
}
