package model

// Every Neutron agent in a namespace hooks its own iptables chains into these two and into the built-in ones.
const (
	FilterTopChain         = "neutron-filter-top"
	PostroutingBottomChain = "neutron-postrouting-bottom"
)
