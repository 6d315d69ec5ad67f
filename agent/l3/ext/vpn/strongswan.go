package vpn

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/netip"
	"strings"

	"shunt/agent/model"
)

// groups has strongSwan's name for each Diffie-Hellman group.
var groups = map[string]string{
	"group2": "modp1024", "group5": "modp1536", "group14": "modp2048", "group15": "modp3072", "group16": "modp4096",
	"group17": "modp6144", "group18": "modp8192", "group19": "ecp256", "group20": "ecp384", "group21": "ecp521",
	"group22": "modp1024s160", "group23": "modp2048s224", "group24": "modp2048s256", "group25": "ecp192", "group26": "ecp224",
	"group27": "ecp224bp", "group28": "ecp256bp", "group29": "ecp384bp", "group30": "ecp512bp", "group31": "curve25519",
}

// dpdActions has those that strongSwan knows by another name.
var dpdActions = map[string]string{"disabled": "none", "restart-by-peer": "restart"}

// forStrongSwan takes a connection that has passed its Check. The options are the stock agent's, so that a daemon of
// either is left alone by the other. Only leftfirewall is missing: its rules would go ahead of the router's firewall.
func forStrongSwan(c model.VPNConnection) model.IPsecConnection {
	var options []string
	add := func(format string, args ...any) { options = append(options, fmt.Sprintf(format, args...)) }
	add("keyexchange=ikev%d", c.IKE.Version)
	addEnd := func(side string, end model.VPNEnd) {
		add("%s=%s", side, end.Address)
		add("%ssubnet=%s", side, join(end.Subnets))
		add("%sid=%s", side, end.Identity())
	}
	addEnd("left", c.Local)
	addEnd("right", c.Peer)
	add("auto=route")
	add("dpdaction=%s", cmp.Or(dpdActions[c.DPD.Action], c.DPD.Action))
	add("dpddelay=%.0fs", c.DPD.Interval.Seconds())
	add("dpdtimeout=%.0fs", c.DPD.Timeout.Seconds())
	add("ike=%s-%s-%s", algorithm(c.IKE.Encryption), algorithm(c.IKE.Integrity), groups[c.IKE.Group])
	add("ikelifetime=%.0fs", c.IKE.Lifetime.Seconds())
	if c.IKE.Aggressive {
		add("aggressive=yes")
	}
	switch p := c.IPsec; {
	case p.AH:
		add("ah=%s-%s", algorithm(p.Integrity), groups[p.Group])
	case strings.Contains(p.Encryption, "cm-"): // CCM and GCM authenticate by themselves.
		add("esp=%s-%s", algorithm(p.Encryption), groups[p.Group])
	default:
		add("esp=%s-%s-%s", algorithm(p.Encryption), algorithm(p.Integrity), groups[p.Group])
	}
	add("lifetime=%.0fs", c.IPsec.Lifetime.Seconds())
	if c.IPsec.Transport {
		add("type=transport")
	} else {
		add("type=tunnel")
	}
	// After 0s, a key is in base64, and so may hold any bytes.
	secret := fmt.Sprintf("%s %s : PSK 0s%s", c.Local.Identity(), c.Peer.Identity(), base64.StdEncoding.EncodeToString([]byte(c.Key)))
	return model.IPsecConnection{Name: string(c.ID), Options: options, Secret: model.Secret(secret), Initiate: !c.Passive}
}

func algorithm(name string) string { return strings.ReplaceAll(name, "-", "") }

func join(subnets []netip.Prefix) string {
	texts := make([]string, len(subnets))
	for i, subnet := range subnets {
		texts[i] = subnet.Masked().String()
	}
	return strings.Join(texts, ",")
}
