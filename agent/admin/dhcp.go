package admin

import (
	"net/netip"

	"shunt/agent/model"
)

// DHCPStatus is the status of the DHCP agent.
type DHCPStatus struct {
	Status
	Networks []DHCPNetwork `json:"networks"`
}

// NetworkState says how far the DHCP agent has got with a network.
type NetworkState string

// The states of a network.
const (
	// NetworkWaiting has not been built yet.
	NetworkWaiting NetworkState = "waiting"
	// NetworkRefused is invalid. Whatever the node had of it is untouched, and DHCPNetwork.Error says why.
	NetworkRefused NetworkState = "refused"
	// NetworkFailed is being retried, in whole or in part; DHCPNetwork.Error says why.
	NetworkFailed NetworkState = "failed"
	// NetworkUnwired is built, but the L2 agent has yet to wire a server's port. No port is reported ready.
	NetworkUnwired NetworkState = "unwired"
	// NetworkUp is served.
	NetworkUp NetworkState = "up"
)

// DHCPNetwork is one network that is scheduled to the node.
type DHCPNetwork struct {
	ID    model.NetworkID `json:"id"`
	Name  model.Name      `json:"name,omitempty"`
	State NetworkState    `json:"state"`
	Error string          `json:"error,omitempty"`
	// Devices and Addresses are those of the node's servers.
	Devices   []string     `json:"devices,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// Ports counts those that the servers know.
	Ports int `json:"ports"`
	// Metadata says that the namespace has a metadata proxy.
	Metadata bool `json:"metadata"`
	// Warnings name what was left out, each with its reason.
	Warnings []string `json:"warnings,omitempty"`
}

// DHCPDryRun is what the DHCP agent would make of the node if it started now.
type DHCPDryRun struct {
	// Networks are as status would show them once they are wired.
	Networks []DHCPNetwork
	Changes  []model.Change
}
