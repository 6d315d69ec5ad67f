/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The maps that the L3 agent compiles. */
#pragma once

#include "switch.h"

#define ROUTER_SLOTS 4096

/* As generations, with a slot for each router. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, ROUTER_SLOTS);
	__type(key, __u32);
	__type(value, __u32);
} router_generations SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, ROUTER_SLOTS);
	__type(key, __u32);
	__type(value, struct tally);
} router_tallies SEC(".maps");

struct routing {
	/* CLOCK_MONOTONIC in nanoseconds. */
	__u64 alive_until;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct routing);
} routing SEC(".maps");

struct entrance {
	struct mac_key port;
	/* Set where distributed routers share the port of a fip- namespace: it then selects the router. */
	__u8 floating_ip[4];
	__u32 zero;
};

/* What becomes of a source without a floating IP, on its way to the gateway or to a floating IP. */
enum masquerade {
	MASQUERADE_NEVER,
	/* Conntrack knows. */
	MASQUERADE_TRACKED,
	/* It may meet a rate limit. */
	MASQUERADE_SLOW,
	/* Conntrack knows, and leaves the source as it is in the connections that it opens to the outside. */
	MASQUERADE_EXEMPT,
};

/* The router's port on the way out. The next hop is left to the slow path, which shows it when it confirms. */
struct route {
	struct mac_key port;
	__u16 mtu;
	bool gateway;
	/* The port is on every node that the router is on. */
	bool distributed;
	/* The port is that of a fip- namespace, which routes the packet once more. */
	bool relayed;
	/* The address is the router's own, for SNAT or port forwarding, and conntrack knows where it leads. */
	bool tracked;
	/* The port's device has the hooks of routerhooks.h, without which no path may cross it. */
	bool hooked;
	/* The numbers of the device's filters (filters.h). */
	__u8 filters;
};

struct router_port {
	__u32 slot;
	/* A hash of the router's id, and never zero. Unlike the slot, it outlasts the agent. */
	__u32 key;
	enum masquerade masquerade;
	__u16 mtu;
	bool gateway;
	/* These two are as in struct route. */
	bool hooked;
	__u8 filters;
	/* The router keeps some connections out of the fast path. */
	bool excludes;
	/* A distributed router's way back out of this port, to its SNAT namespace. Its MTU is zero if there is none. */
	struct route to_snat;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, struct entrance);
	__type(value, struct router_port);
} router_ports SEC(".maps");

struct route_key {
	/* Counts the 32 bits between it and the destination too. */
	__u32 prefix_length;
	__u16 slot;
	__u16 ipv6;
	__u8 destination[16];
} ALIGNED(8);

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, struct route_key);
	__type(value, struct route);
} routes SEC(".maps");

enum nat_kind { NAT_DESTINATION, NAT_SOURCE };

struct nat_key {
	__u32 slot;
	enum nat_kind kind;
	__u8 from[4];
};

struct nat {
	/* Zero for an address with a rate limit, which only the namespace enforces. */
	__u8 to[4];
} ALIGNED(4);

/* Each floating IP twice: to its fixed address as a destination, and from it as a source. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, struct nat_key);
	__type(value, struct nat);
} floating_ips SEC(".maps");

/* Replaces address if the router translates it, and says whether it does. */
INLINE bool translate(__u32 slot, enum nat_kind kind, __u8 *address)
{
	struct nat_key key = { .slot = slot, .kind = kind };
	const struct nat *nat;

	IP(key.from) = IP(address);
	nat = bpf_map_lookup_elem(&floating_ips, &key);
	if (nat)
		IP(address) = IP(nat->to);
	return nat;
}

INLINE const struct route *route_to(__u32 slot, bool ipv6, const __u8 *destination)
{
	struct route_key key = { .prefix_length = 32 + 128, .slot = slot, .ipv6 = ipv6 };

	address_copy(key.destination, destination);
	return bpf_map_lookup_elem(&routes, &key);
}
