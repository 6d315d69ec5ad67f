/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Security groups, as far as they allow TCP and UDP. The maps may lack a rule, whose packets then go to OVS, but they
 * never allow what OVS would not.
 *
 * A policy is the rules of a port, and ports with equal rules share one. A look-up takes two steps: "services" leads
 * from the policy and the destination port to address sets, and "members" says whether the far end is in one of them.
 * Neither a policy's nor a set's id is ever used twice.
 */
#pragma once

#include "parse.h"

/* A range of ports is cut into aligned blocks. The longest match wins, so a block also lists the sets of those around it. */
struct service_key {
	/* Counts the 64 bits between it and the port too. */
	__u32 prefix_length;
	__u32 policy;
	/* The port opens the connection. */
	bool egress;
	bool ipv6;
	__u16 protocol;
	__u8 port[2];
	__u16 zero;
};

enum set { SET_NONE, SET_EVERYONE, SET_FIRST_FREE };

#define MAX_SETS 15

struct service {
	/* The kernel may give an element to another key while a core still reads it. */
	__u32 policy;
	__u32 sets[MAX_SETS];
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 262144);
	__type(key, struct service_key);
	__type(value, struct service);
} services SEC(".maps");

/* A set is a remote group, an address group, or the prefixes that the rules for one block of ports name. */
struct member_key {
	/* Counts the 64 bits between it and the address too. */
	__u32 prefix_length;
	__u32 set;
	__u32 ipv6;
	__u8 address[16];
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 524288);
	__type(key, struct member_key);
	__type(value, bool);
} members SEC(".maps");

INLINE const struct service *service_of(__u32 policy, bool egress, const struct tuple *tuple, __u16 port)
{
	struct service_key key = {
		.prefix_length = 64 + 16, .policy = policy, .egress = egress, .ipv6 = tuple->ipv6,
		.protocol = tuple->protocol, .port = { port >> 8, port },
	};

	return bpf_map_lookup_elem(&services, &key);
}

/* Says whether a policy lets a connection to port open, in the direction given and with remote at its far end. */
INLINE bool policy_allows(__u32 policy, bool egress, const struct tuple *tuple, __u16 port, const __u8 *remote)
{
	const struct service *service = service_of(policy, egress, tuple, port);
	struct member_key key;

	if (!service)
		return false;
	key.prefix_length = 64 + 128;
	key.ipv6 = tuple->ipv6;
	UNROLLED
	for (int i = 0; i < 4; i++)
		((__u32 *)key.address)[i] = ((const __u32 *)remote)[i];
	for (int i = 0; i < MAX_SETS; i++) {
		key.set = READ_ONCE(service->sets[i]);
		if (key.set == SET_NONE || READ_ONCE(service->policy) != policy)
			return false;
		if (key.set == SET_EVERYONE || bpf_map_lookup_elem(&members, &key))
			return true;
	}
	return false;
}
