package diagnose

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/admin"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
	neutronl2 "shunt/agent/source/neutron/l2"
)

// switchNode checks the node for the L2 agent.
func (c *checker) switchNode(ctx context.Context, request Request) {
	settings := c.Switch
	c.loadPrograms()
	c.pinPath()
	c.writable("[shunt] run_dir", c.RunDir)
	ready := c.program(SeverityError, "ovs-ofctl", "writes the flows")
	ready = c.firewallPrograms(settings.Firewall) && ready
	if path := settings.MetadataPath; path != nil {
		c.program(SeverityError, "haproxy", "serves metadata for the extension metadata_path")
		c.writable("[DEFAULT] state_path", path.StateDir)
	}
	db := ovs.NewReader(settings.OVS)
	defer db.Close()
	if !c.database(ctx, db, settings.OVS) {
		return
	}
	ready = c.vswitchd(ctx, settings.OVS) && ready
	c.datapath(settings.OVS.Datapath)
	ready = c.bridges(db, settings) && ready
	underlay := c.underlay(db, settings.Tunnels)
	if !c.mayDryRun("ports", ready) {
		return
	}
	var reading neutronl2.Reading
	outcome, err := request.Switch(ctx, c.Settings, func(ctx context.Context, ids []model.PortID) (_ model.SwitchUpdate, err error) {
		if c.Topology != nil {
			reading.SwitchUpdate = c.Topology.SwitchUpdate(settings, ids)
		} else {
			reading, err = neutronl2.Read(ctx, c.server, settings, ids)
		}
		return reading.SwitchUpdate, err
	})
	if err != nil {
		c.fail("ports", "cannot work out what the agent would do: "+err.Error(), "remove this cause, and check again")
		return
	}
	c.switchFeatures(reading.Ports)
	c.ports(outcome)
	c.services(reading.Ports)
	c.portFirewalls(reading.Ports)
	c.traffic(ctx, db, reading, outcome.Ports)
	c.hybridPlugs(db, settings.Firewall, outcome.Ports)
	c.mtus(db, settings, underlay, outcome.Ports)
	c.addChanges(outcome.Changes)
	if c.checkup.Changes != nil && !outcome.ForwardingKnown {
		c.pass("diff", "tunnel peers and remote MACs are left out: the server names them only to the running agent")
	}
}

func (c *checker) database(ctx context.Context, db *ovs.DB, settings model.OVSSettings) bool {
	if err := db.Connect(ctx); err != nil {
		c.fail("ovs", err.Error(), fmt.Sprintf("start Open vSwitch, give the agent access to %s, or correct [ovs] ovsdb_connection", settings.RunDir))
		return false
	}
	return true
}

func (c *checker) vswitchd(ctx context.Context, settings model.OVSSettings) bool {
	version, err := ovs.NewSwitchd(settings).Call(ctx, "version")
	if err != nil {
		c.fail("ovs", err.Error(), fmt.Sprintf("start ovs-vswitchd, give the agent access to %s, or correct [shunt] ovs_run_dir", settings.RunDir))
		return false
	}
	version, _, _ = strings.Cut(version, "\n")
	c.pass("ovs", version+" is running")
	return true
}

func (c *checker) datapath(datapath model.Datapath) {
	if datapath != model.KernelDatapath {
		return
	}
	// Asking for the family by name would load the module.
	families, err := netlink.GenlFamilyList()
	if err == nil && !slices.ContainsFunc(families, func(f *netlink.GenlFamily) bool { return f.Name == "ovs_datapath" }) {
		c.fail("ovs", "datapath_type is system, but the kernel's openvswitch module is not loaded",
			"run modprobe openvswitch, or set [ovs] datapath_type = netdev")
	}
}

// bridges reports whether the agent would start with them.
func (c *checker) bridges(db *ovs.DB, settings model.SwitchSettings) bool {
	const subject = "bridges"
	complete := true
	names := []string{settings.OVS.IntegrationBridge}
	if len(settings.Tunnels.Types) > 0 {
		names = append(names, settings.Tunnels.Bridge)
	}
	for _, physicalNetwork := range slices.Sorted(maps.Keys(settings.BridgeMappings)) {
		name := settings.BridgeMappings[physicalNetwork]
		if _, exists := db.Bridge(name); !exists {
			complete = false
			fix := fmt.Sprintf("run ovs-vsctl add-br %[1]s -- add-port %[1]s NIC, or correct [ovs] bridge_mappings", name)
			if settings.MetadataPath != nil && physicalNetwork == model.MetadataPhysicalNetwork {
				fix = fmt.Sprintf("run ovs-vsctl add-br %s, for the extension metadata_path", name)
			}
			c.fail(subject, fmt.Sprintf("bridge %s of physical network %s does not exist", name, physicalNetwork), fix)
			continue
		}
		names = append(names, name)
	}
	var states []string
	for _, name := range names {
		switch bridge, exists := db.Bridge(name); {
		case !exists:
			name += " (to be created)"
		case bridge.Datapath != settings.OVS.Datapath:
			c.fail(subject, fmt.Sprintf("%s is on the %s datapath, and the agent would move it to %s", name, bridge.Datapath, settings.OVS.Datapath),
				fmt.Sprintf("set [ovs] datapath_type = %s, unless the move is meant", bridge.Datapath))
		}
		states = append(states, name)
	}
	for _, iface := range db.Interfaces() {
		// A port's own error is reported with the port.
		if iface.Error != "" && iface.PortID() == "" && slices.Contains(names, iface.Bridge) {
			c.fail(subject, fmt.Sprintf("%s on %s does not work: %s", iface.Name, iface.Bridge, iface.Error),
				"restore the device, or run ovs-vsctl del-port "+iface.Port.Name)
		}
	}
	if complete {
		c.pass(subject, strings.Join(states, ", "))
	}
	return complete
}

// A bottleneck is the device with the smallest MTU on a way out of the node. Its MTU is zero if none is known.
type bottleneck struct {
	device string
	mtu    int
}

// narrowedBy takes in the NICs of a bridge.
func (b bottleneck) narrowedBy(db *ovs.DB, bridge string) bottleneck {
	for _, iface := range db.Interfaces() {
		if iface.Bridge == bridge && iface.Type != "patch" && iface.Type != "internal" && iface.MTU != 0 && (b.mtu == 0 || iface.MTU < b.mtu) {
			b = bottleneck{iface.Name, iface.MTU}
		}
	}
	return b
}

func (c *checker) underlay(db *ovs.DB, tunnels model.TunnelSettings) bottleneck {
	if len(tunnels.Types) == 0 {
		return bottleneck{}
	}
	holder, err := netdev.Holding(tunnels.LocalIP)
	if err != nil {
		c.fail("underlay", err.Error(), "set [ovs] local_ip to an address of this node; in a container, use the host's network")
		return bottleneck{}
	}
	way := bottleneck{holder.Attrs().Name, holder.Attrs().MTU}
	if iface, _ := db.Interface(way.device); iface.Type == "internal" {
		way = way.narrowedBy(db, iface.Bridge)
	}
	var fits []string
	for _, kind := range tunnels.Types {
		fits = append(fits, fmt.Sprintf("%s networks up to %d", tunnelNames[kind], way.mtu-tunnels.Overhead(kind)))
	}
	c.pass("underlay", fmt.Sprintf("%s leaves by %s with MTU %d, which fits %s", tunnels.LocalIP, way.device, way.mtu, strings.Join(fits, ", ")))
	return way
}

var tunnelNames = map[model.NetworkType]string{model.NetworkVXLAN: "VXLAN", model.NetworkGRE: "GRE", model.NetworkGeneve: "Geneve"}

// mtus goes by the ports' devices, which Nova gives their network's MTU. Internal ports are left out: OVS does not
// follow their MTU into a namespace.
func (c *checker) mtus(db *ovs.DB, settings model.SwitchSettings, underlay bottleneck, ports []admin.PortDryRun) {
	ways := map[string]bottleneck{}
	for physicalNetwork, bridge := range settings.BridgeMappings {
		ways[physicalNetwork] = bottleneck{}.narrowedBy(db, bridge)
	}
	var oversize grouped
	for _, port := range ports {
		way, overhead := ways[port.Segment.PhysicalNetwork], 0
		if port.Segment.Type.Tunnelled() {
			way, overhead = underlay, settings.Tunnels.Overhead(port.Segment.Type)
		}
		if iface, _ := db.Interface(port.Device); iface.Type != "internal" && way.mtu != 0 && iface.MTU+overhead > way.mtu {
			oversize.add(fmt.Sprintf("MTU %d on %s network %s needs %d on %s, which has %d; large packets are lost",
				iface.MTU, port.Segment.Type, model.Label(port.Network, port.NetworkName), iface.MTU+overhead, way.device, way.mtu), port.Label())
		}
	}
	for _, line := range oversize.lines() {
		c.fail("mtu", line, "raise the MTU of that device and of the fabric, or lower the network's and restart its VMs")
	}
}

func (c *checker) ports(outcome admin.SwitchDryRun) {
	const subject = "ports"
	var unbound, failed, deviceless, slow grouped
	wired, fast := 0, 0
	for _, port := range outcome.Ports {
		switch id := port.Label(); {
		case port.State == admin.PortUnbound:
			unbound.add("unbound: unknown or not bound to this host, so kept in the dead VLAN", id)
		case port.State == admin.PortFailed:
			failed.add(port.Error, id)
		case port.Error != "":
			deviceless.add(port.Error, id)
		case port.State == admin.PortUp && port.Accelerated:
			wired, fast = wired+1, fast+1
		case port.State == admin.PortUp:
			wired++
			slow.add(port.Reason, id)
		}
	}
	c.pass(subject, fmt.Sprintf("%d of %d plugged ports would be wired", wired, len(outcome.Ports)))
	for _, line := range unbound.lines() {
		c.warn(subject, line, "make [DEFAULT] host equal to the port's binding:host_id or node, or remove a leftover with ovs-vsctl del-port")
	}
	for _, line := range deviceless.lines() {
		c.warn(subject, line, "plug the port again, or remove a leftover with ovs-vsctl del-port")
	}
	for _, line := range failed.lines() {
		c.fail(subject, line, "remove that cause, such as by adding the network to [ovs] bridge_mappings or [agent] tunnel_types, or move the port to another node")
	}
	c.acceleration(fast, wired, "wired ports", append(outcome.Limits, slow.lines()...))
}
