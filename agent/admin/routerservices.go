package admin

import "net/netip"

// RouterServices is what the node has of a router's conntrack helpers, NDP proxies and logs.
type RouterServices struct {
	ConntrackHelpers int `json:"conntrack_helpers,omitempty"`
	// NDPProxy says that the router has it enabled, and Published has the addresses for which this node answers.
	NDPProxy   bool         `json:"ndp_proxy,omitempty"`
	Published  []netip.Addr `json:"published,omitempty"`
	SNATLogged bool         `json:"snat_logged,omitempty"`
	// LoggedPorts is how many of its interfaces have a log of their firewall.
	LoggedPorts int `json:"logged_ports,omitempty"`
}
