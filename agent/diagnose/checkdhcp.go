package diagnose

import (
	"context"
	"fmt"
	"os/exec"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/dhcp/apply"
	"shunt/agent/dhcp/plan"
	"shunt/agent/haproxy"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	neutrondhcp "shunt/agent/source/neutron/dhcp"
)

// dhcpNode checks the node for the DHCP agent.
func (c *checker) dhcpNode(ctx context.Context, request Request) {
	settings := c.DHCP
	c.writable("[shunt] run_dir", c.RunDir)
	c.writable("[DEFAULT] dhcp_confs", settings.ConfigDir)
	if settings.LogDir != "" {
		c.writable("[DEFAULT] dnsmasq_base_log_dir", settings.LogDir)
	}
	if settings.Metadata.Enabled {
		c.writable("[DEFAULT] external_pids", settings.Daemons.PIDDir)
		c.writable("[DEFAULT] state_path", settings.Metadata.ConfigDir)
	}
	c.mounts()
	ready := c.dhcpPrograms(ctx)
	c.integrationBridge(ctx, settings.OVS, "DHCP servers")
	if !c.mayDryRun("networks", ready) {
		return
	}
	outcome, err := request.DHCP(ctx, c.Settings, func(ctx context.Context, present []model.NetworkID) ([]*model.DHCPNetwork, error) {
		return neutrondhcp.Read(ctx, c.server, settings, present)
	})
	if err != nil {
		c.fail("networks", "cannot work out what the agent would do: "+err.Error(), "remove this cause, and check again")
		return
	}
	c.networks(outcome.Networks)
	c.addChanges(outcome.Changes)
}

// dhcpPrograms reports whether those that a dry run needs are there.
func (c *checker) dhcpPrograms(ctx context.Context) bool {
	before, ready := len(c.checkup.Findings), true
	for _, name := range iptables.Programs(sysctl.Families()) {
		ready = c.program(SeverityError, name, "handles the rules of DHCP namespaces") && ready
	}
	if c.program(SeverityError, string(plan.Service), "serves DHCP and DNS") {
		// This only parses. A tag in a host's line came with version 2.81.
		args := append(plan.ConfiguredArguments(&c.DHCP), "--test", "--dhcp-host=tag:dhcpv6")
		if output, err := exec.CommandContext(ctx, string(plan.Service), args...).CombinedOutput(); err != nil {
			c.fail("programs", fmt.Sprintf("dnsmasq refuses its options: %v: %.500s", err, output),
				"install dnsmasq 2.81 or later, and correct the dnsmasq_ options and the file that dnsmasq_config_file names")
		}
	}
	for _, name := range []string{apply.ReleaseIPv4, apply.ReleaseIPv6} {
		c.program(SeverityWarning, name, "frees the lease of a deleted port, which otherwise takes a restart of dnsmasq")
	}
	if c.DHCP.Metadata.Enabled {
		c.program(SeverityError, string(haproxy.Service), "is each network's metadata proxy")
	}
	if len(c.checkup.Findings) == before {
		c.pass("programs", "all that DHCP servers need are installed")
	}
	return ready
}

func (c *checker) networks(networks []admin.DHCPNetwork) {
	var found dryRunFaults
	served := 0
	for _, n := range networks {
		switch id := model.Label(n.ID, n.Name); {
		case strings.Contains(n.Error, neutrondhcp.ErrNoPort.Error()):
			found.unread.add("not checked: "+n.Error, id)
		case n.State == admin.NetworkRefused:
			found.refused.add(n.Error, id)
		case n.State == admin.NetworkFailed:
			found.failed.add(n.Error, id)
		default:
			served++
			for _, warning := range n.Warnings {
				found.partial.add(warning, id)
			}
		}
	}
	c.summarize("network", "served", "remove this cause, or run with the DHCP agent's privileges and mounts", served, len(networks), found)
}
