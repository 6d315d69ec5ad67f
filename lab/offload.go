package lab

import "shunt/agent/linux/netdev"

// vlanOffloads let a VLAN tag travel beside its frame, where XDP cannot see it.
var vlanOffloads = []string{"tx-vlan-hw-insert", "rx-vlan-hw-parse", "tx-vlan-stag-hw-insert", "rx-vlan-stag-hw-parse"}

// DisableOffloads makes a device's frames complete and of wire size. The userspace datapath fills in no checksums
// and splits no segments.
func (n *Namespace) DisableOffloads(device string) error {
	return n.Do(func() error { return disableOffloads(device) })
}

func disableOffloads(device string) error {
	return netdev.SetFeatures(device, false, append([]string{"tx-checksum-ip-generic", "tx-checksum-sctp", "rx-gro"}, vlanOffloads...)...)
}
