package diagnose

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
)

// A kernelFeature is something that a kernel may have been built without.
type kernelFeature struct {
	modules string
	// try uses the feature in an empty network namespace.
	try func() error
}

const loopbackIndex = 1

var (
	policing = kernelFeature{"sch_ingress, cls_u32 and act_police", func() error {
		ingress := netlink.QdiscAttrs{LinkIndex: loopbackIndex, Parent: netlink.HANDLE_INGRESS, Handle: netlink.MakeHandle(0xffff, 0)}
		if err := netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: ingress}); err != nil {
			return err
		}
		police := netlink.NewPoliceAction()
		police.Rate, police.Burst = 1<<20, 1<<16
		return netlink.FilterAdd(&netlink.U32{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: loopbackIndex, Parent: ingress.Handle, Priority: 1, Protocol: unix.ETH_P_IP},
			Sel:         &netlink.TcU32Sel{Flags: nl.TC_U32_TERMINAL, Keys: []netlink.TcU32Key{{}}},
			Actions:     []netlink.Action{police},
		})
	}}
	shaping = kernelFeature{"sch_htb", func() error {
		return netlink.QdiscAdd(netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: loopbackIndex, Parent: netlink.HANDLE_ROOT}))
	}}
	veths = deviceFeature(&netlink.Veth{LinkAttrs: probeDevice, PeerName: "peer"})
	// GRE is not probed, because loading its module adds devices to every namespace.
	tunnelFeatures = map[model.NetworkType]kernelFeature{
		model.NetworkVXLAN:  deviceFeature(&netlink.Vxlan{LinkAttrs: probeDevice, FlowBased: true}),
		model.NetworkGeneve: deviceFeature(&netlink.Geneve{LinkAttrs: probeDevice, FlowBased: true}),
	}
	probeDevice = netlink.LinkAttrs{Name: "probe", TxQLen: -1}
)

func deviceFeature(device netlink.Link) kernelFeature {
	return kernelFeature{device.Type(), func() error { return netlink.LinkAdd(device) }}
}

// probe tries a feature that the configuration turns on. Its absence is an error if something is known to use it.
func (c *checker) probe(feature kernelFeature, purpose string, used bool) {
	const subject = "kernel"
	switch err := netns.DoInScratch(feature.try); {
	case err == nil:
		c.pass(subject, fmt.Sprintf("has %s, for %s", feature.modules, purpose))
	case errors.Is(err, fs.ErrPermission):
		c.pass(subject, fmt.Sprintf("was not probed for %s, for %s; check as root to do that", feature.modules, purpose))
	default:
		c.add(errorIf(used), subject, fmt.Sprintf("%s need %s, which cannot be used: %v", purpose, feature.modules, err),
			"install the kernel's modules, or a kernel that has them")
	}
}

// switchFeatures is given the ports that the source has answered for.
func (c *checker) switchFeatures(ports map[model.PortID]*model.Port) {
	if c.Switch.QoS {
		var policed, shaped bool
		for _, port := range ports {
			if port != nil {
				policed, shaped = policed || port.QoS.Egress.Kbps != 0, shaped || port.QoS.Ingress.Kbps != 0 || port.QoS.MinKbps != 0
			}
		}
		c.probe(policing, "ports' egress bandwidth limits", policed)
		c.probe(shaping, "ports' ingress bandwidth limits and minimum bandwidths", shaped)
	}
	for _, kind := range c.Switch.Tunnels.Types {
		if feature, known := tunnelFeatures[kind]; known && c.Switch.OVS.Datapath == model.KernelDatapath {
			c.probe(feature, tunnelNames[kind]+" tunnels", true)
		}
	}
	// This module is only looked for. Loading it would have every Linux bridge filtered.
	if _, err := sysctl.Get("net/bridge/bridge-nf-call-iptables"); err != nil && c.Switch.Firewall == model.HybridFirewall {
		c.fail("kernel", "the iptables_hybrid firewall needs br_netfilter, which is not loaded", "run modprobe br_netfilter, and load it at boot")
	}
}

// routerFeatures is given the routers that the source has named.
func (c *checker) routerFeatures(routers []*model.Router) {
	if on := c.Router.Extensions; on.FloatingIPQoS || on.GatewayQoS {
		var ingress, egress bool
		note := func(limits model.RateLimits) {
			ingress, egress = ingress || limits.Ingress.Kbps != 0, egress || limits.Egress.Kbps != 0
		}
		for _, r := range routers {
			if r.Gateway != nil {
				note(r.Gateway.Limits)
			}
			for _, floating := range r.FloatingIPs {
				note(floating.Limits)
			}
		}
		c.probe(policing, "routers' rate limits", ingress || egress)
		c.probe(shaping, "routers' egress rate limits", egress)
	}
	if c.Router.UseVeth || c.Router.Mode != model.ModeLegacy {
		c.probe(veths, "routers' devices", true)
	}
}
