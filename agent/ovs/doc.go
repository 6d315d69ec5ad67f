// Package ovs talks to Open vSwitch: to ovsdb-server through DB, and to ovs-vswitchd through Switchd.
//
// Both wire protocols end here. The rest of the agent sees typed rows, transactions and flows.
package ovs
