/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The maps that the L2 agent compiles, and the look-ups in them: whose is this device, where is that MAC? */
#pragma once

#include "counters.h"

enum encapsulation { ENCAP_NONE, ENCAP_VXLAN, ENCAP_GENEVE, ENCAP_GRE, ENCAPSULATIONS };

struct node {
	/* Keys every hash, so that a guest cannot aim at another flow's entry. */
	__u64 seed;
	/* CLOCK_MONOTONIC in nanoseconds. */
	__u64 alive_until;
	__u32 lease_jiffies;
	/* The device that carries the tunnels, with this node's address on it. Zero if there is none. */
	__u32 uplink;
	/* The kernel's device for each encapsulation, or zero. */
	__u32 tunnel_devices[ENCAPSULATIONS];
	__u8 local_ip[16];
	__u8 local_mac[6];
	__u16 vxlan_port;
	/* What a distributed router's frames have for a source when they leave the node, if distributed is set. */
	__u8 dvr_mac[6];
	bool distributed;
	bool underlay_ipv6;
	/* The uplink carries flat or VLAN networks as well. */
	bool uplink_shared;
	bool tcp_allowed;
	/* The last change of the kill switch that the agent has followed. */
	__u32 changes_followed;
	/* For this long conntrack takes a UDP connection for a single exchange. */
	__u32 udp_youth_jiffies;
	/* Some port has a meter on what it receives. */
	bool meters_received;
	/* The kernel knows ADJ_ROOM_DECAP_UDP. */
	bool decapsulates_segmented;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct node);
} node SEC(".maps");

ONLY_VALUE(node);

INLINE const struct node *this_node(void)
{
	return &node_value;
}

/*
 * Every port and segment has a slot that holds its generation, or zero while it is suspended. A lease names the
 * generations under which it was granted and dies with them. Generations only grow, across all slots.
 */
enum slot {
	/* The newest generation handed out. */
	SLOT_NEWEST,
	/* Shared by all routed flows: it changes when a router's port is taken from the switch. */
	SLOT_TRANSIT,
	SLOT_FIRST_FREE,
	SLOTS = 8192,
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, __u32);
} generations SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, struct tally);
} tallies SEC(".maps");

struct slot_generation {
	__u32 slot;
	__u32 generation;
};

INLINE __u32 generation_in(void *map, __u32 slot)
{
	__u32 *generation = bpf_map_lookup_elem(map, &slot);

	return generation ? READ_ONCE(*generation) : 0;
}

/* Where a packet enters or leaves the node. */
struct place {
	/* For a tunnel, the negative of its encapsulation. */
	__s32 ifindex;
	/* A tunnel's VNI or key, or the VLAN tag with its priority bits. */
	__u32 segment;
	__u8 peer[16];
} ALIGNED(8);

INLINE bool is_tunnel(const struct place *place)
{
	return place->ifindex < 0;
}

INLINE enum encapsulation encapsulation_of(const struct place *tunnel)
{
	return -tunnel->ifindex;
}

/* A place without its peer and its priority bits. A port has a VLAN id if it is a trunk's subport. */
struct attachment_key {
	__s32 ifindex;
	__u32 id;
};

#define VLAN_ID_MASK 0x0fff

INLINE struct attachment_key key_on(__u32 ifindex, __u32 vlan_tag)
{
	return (struct attachment_key){ .ifindex = ifindex, .id = vlan_tag & VLAN_ID_MASK };
}

/* What a place leads to. A network is named by a hash of its id: unlike a local VLAN, that is never reused. */
struct attachment {
	__u64 network;
	__u32 slot;
	/* The largest IP packet that may leave here. */
	__u16 mtu;
	/* The network's zone in the table of connections, or zero if none open on it. */
	__u16 zone;
	/* Nothing but a port's rules sets some of the packets between two MACs apart from others, so it may have paths. */
	bool has_paths;
};

#define MAX_SOURCES 16

struct source {
	__u8 address[16];
	__u8 mask[16];
	__u8 mac[6];
	bool ipv6;
} ALIGNED(8);

/* Where a port's firewall tracks its connections. All zero if it does not. */
struct zone {
	__u16 id;
	/* The zone is in the userspace datapath's own conntrack, which no agent can write. */
	bool userspace;
	__u8 zero;
} ALIGNED(4);

struct device {
	struct attachment attachment;
	struct zone zone;
	/* The id of its rules, or zero if the maps lack them. */
	__u32 policy;
	bool several_macs;
	/* Port security is off. */
	bool any_source;
	/* OVS gives the port's packets this DSCP. */
	bool marks;
	__u8 dscp;
	__u8 source_count;
	/* It has others in further_sources. */
	bool has_further_sources;
	struct source sources[MAX_SOURCES];
};

/* Accelerated ports. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 8192);
	__type(key, struct attachment_key);
	__type(value, struct device);
} devices SEC(".maps");

struct source_key {
	/* Counts the 160 bits between it and the address too. */
	__u32 prefix_length;
	__u32 slot;
	__u64 network;
	__u8 mac[6];
	__u16 ipv6;
	__u8 address[16];
};

/* The sources for which a port's own entry has no room. */
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 262144);
	__type(key, struct source_key);
	__type(value, bool);
} further_sources SEC(".maps");

/* The ways to other nodes. A segment on a bond has an entry for each leg. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, struct attachment_key);
	__type(value, struct attachment);
} segments SEC(".maps");

/* A tunnel's place without a segment. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 16384);
	__type(key, struct place);
	__type(value, bool);
} peers SEC(".maps");

struct mac_key {
	__u64 network;
	__u8 mac[6];
	__u16 zero;
};

enum owner_kind {
	/* A local port that stays on the slow path. */
	OWNER_SLOW,
	OWNER_DEVICE,
	OWNER_PEER,
	/* A local router's port. The L3 agent's maps say what lies behind it. */
	OWNER_ROUTER,
};

struct owner {
	__u8 peer[16];
	struct attachment_key device;
	enum owner_kind kind;
	/* For a device: the source that OVS gives to IPv4 and IPv6 from other nodes' distributed routers, if any. */
	__u8 gateway_macs[2][6];
} ALIGNED(8);

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 262144);
	__type(key, struct mac_key);
	__type(value, struct owner);
} macs SEC(".maps");

/* Where MACs that the agent does not know were last seen. A hint: the slow path still has to agree. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 32768);
	__type(key, struct mac_key);
	__type(value, struct place);
} learned SEC(".maps");

/* By a segment's slot: how often one of its learned MACs has moved. That ends the leases which rest on any of them. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, __u32);
} moves SEC(".maps");

struct dvr_mac_key {
	__u8 mac[6];
};

/* The other nodes' counterparts of node.dvr_mac. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 16384);
	__type(key, struct dvr_mac_key);
	__type(value, bool);
} dvr_macs SEC(".maps");

INLINE struct mac_key mac_on(__u64 network, const __u8 *mac)
{
	struct mac_key key = { .network = network };

	mac_copy(key.mac, mac);
	return key;
}

INLINE const struct device *device_at(struct attachment_key key)
{
	return bpf_map_lookup_elem(&devices, &key);
}

/* Returns what place leads to, or NULL. If it is a port, device is set too. */
INLINE const struct attachment *attachment_at(const struct place *place, const struct device **device)
{
	struct place key = *place;

	*device = NULL;
	if (is_tunnel(place)) {
		key.segment = 0;
		return bpf_map_lookup_elem(&peers, &key) ? bpf_map_lookup_elem(&segments, place) : NULL;
	}
	key.segment &= VLAN_ID_MASK;
	*device = bpf_map_lookup_elem(&devices, &key);
	return *device ? &(*device)->attachment : bpf_map_lookup_elem(&segments, &key);
}

INLINE bool owner_is_at(const struct owner *owner, const struct place *place)
{
	if (owner->kind == OWNER_DEVICE)
		return owner->device.ifindex == place->ifindex && owner->device.id == (place->segment & VLAN_ID_MASK);
	return owner->kind == OWNER_PEER && is_tunnel(place) && address_equal(owner->peer, place->peer);
}

/* Neither place is a port. A network has one way to other nodes, and the legs of a bond are all the same to it. */
INLINE bool learned_is_at(const struct place *seen, const struct place *place)
{
	return seen && address_equal(seen->peer, place->peer);
}

INLINE bool mac_lives_at(const struct mac_key *key, const struct place *place, bool is_port, bool *by_learning)
{
	const struct owner *owner = bpf_map_lookup_elem(&macs, key);

	*by_learning = !owner;
	if (owner)
		return owner_is_at(owner, place);
	return !is_port && learned_is_at(bpf_map_lookup_elem(&learned, key), place);
}
