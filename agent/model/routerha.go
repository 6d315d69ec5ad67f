package model

import (
	"net/netip"
	"time"
)

// VRRP is one node's part in an HA router.
type VRRP struct {
	// Port is the node's leg in the network on which the router's nodes elect their primary.
	Port RouterPort
	// Wired says that the L2 agent has connected Port. Until then the node would hear no other, and elect itself.
	Wired bool
	// ID is the virtual router ID, from 1.
	ID uint8
	// Priority is zero for the default, which is 50.
	Priority uint8
}

// HAState is a node's state in an HA router, spelt as in the router's state file.
type HAState string

// The states.
const (
	// HANone is the state of a router in whose VRRP the node has no part.
	HANone    HAState = ""
	HAPrimary HAState = "primary"
	HABackup  HAState = "backup"
)

// HASettings shapes the keepalived of each HA router.
type HASettings struct {
	// ConfigDir is ha_confs_path.
	ConfigDir string
	// AuthType is PASS or AH. It counts only with an AuthPassword, which must hold no control character.
	AuthType, AuthPassword string
	// AdvertInterval is in whole seconds, from 1 to 255.
	AdvertInterval time.Duration
	// HealthCheckInterval is in whole seconds, and zero if the primary does not ping its next hops.
	HealthCheckInterval time.Duration
	// NoTrack is keepalived_use_no_track.
	NoTrack    bool
	Conntrackd ConntrackdSettings
}

// ConntrackdSettings are the ha_conntrackd_* options.
type ConntrackdSettings struct {
	Enabled                          bool
	HashSize, HashLimit, UnixBacklog int
	// EventBuffer and MaxEventBuffer are socketbuffersize and socketbuffersize_max_grown.
	EventBuffer, MaxEventBuffer int
	// SendBuffer and ReceiveBuffer are sndsocketbuffer and rcvsocketbuffer.
	SendBuffer, ReceiveBuffer int
	// Multicast is an IPv4 group. A router's UDP port is BasePort (ha_conntrackd_group) plus its virtual router ID.
	Multicast netip.Addr
	BasePort  uint16
}
