package main

import (
	"shunt/agent/l2/ext/dhcp"
	"shunt/agent/l2/ext/dns"
	"shunt/agent/l2/ext/dvr"
	fdb "shunt/agent/l2/ext/fdb/applier"
	hybridfw "shunt/agent/l2/ext/hybridfw/applier"
	"shunt/agent/l2/ext/localip"
	metadatapath "shunt/agent/l2/ext/metadatapath/applier"
	"shunt/agent/l2/ext/ovsfw"
	qos "shunt/agent/l2/ext/qos/applier"
	"shunt/agent/l2/ext/trunk"
	l2plan "shunt/agent/l2/plan"
	"shunt/agent/l3/ext/cthelper"
	"shunt/agent/l3/ext/firewall"
	"shunt/agent/l3/ext/firewalllog"
	"shunt/agent/l3/ext/metadata"
	"shunt/agent/l3/ext/ndpproxy"
	"shunt/agent/l3/ext/portforward"
	l3qos "shunt/agent/l3/ext/qos"
	"shunt/agent/l3/ext/radvd"
	"shunt/agent/l3/ext/snatlog"
	"shunt/agent/l3/ext/vpn"
	l3plan "shunt/agent/l3/plan"
	"shunt/agent/model"
)

// switchExtensions lists the L2 agent's extensions. Status gives the reason of the first that keeps a port slow.
func switchExtensions(s model.SwitchSettings) (list []l2plan.Extension) {
	add := func(on bool, extension l2plan.Extension) {
		if on {
			list = append(list, extension)
		}
	}
	add(s.QoS, qos.New())
	add(!s.NoTrunks, new(trunk.Extension))
	add(s.LocalIPs, new(localip.Extension))
	add(s.SharedNICs != nil, fdb.New())
	add(s.DHCP != nil, dhcp.Extension{Settings: s.DHCP})
	add(s.DNSForwarder != nil, dns.Extension{Settings: s.DNSForwarder})
	add(s.MetadataPath != nil, metadatapath.New(s.MetadataPath))
	add(s.DistributedRouting, dvr.Extension{})
	add(s.HasFirewall(), new(ovsfw.Extension))
	add(s.Firewall == model.HybridFirewall, hybridfw.New())
	add(s.Firewall == model.OVSFirewall, new(hybridfw.Leftovers))
	return list
}

// routerExtensions lists the L3 agent's extensions, in the order in which the stock agent has their iptables rules.
var routerExtensions = []l3plan.Extension{
	metadata.Share, radvd.Share, portforward.Share, l3qos.Share, vpn.Share, cthelper.Share, snatlog.Share, ndpproxy.Share, firewalllog.Share, firewall.Share,
}
