/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The flow cache: what the slow path was seen to do with a flow, and for how long that may be repeated. */
#pragma once

#include "router.h"
#include "seal.h"
#include "vxlan.h"

/* What the slow path changed in the flow's packets. The tickets are for routed flows, the addresses for IPv4. */
struct rewrite {
	struct ticket router;
	__u32 transit_generation;
	__u8 destination_mac[6];
	__u8 source_mac[6];
	__u8 source[4];
	__u8 destination[4];
};

struct plan {
	/* In jiffies. */
	__u64 expires;
	struct ticket input;
	struct ticket output;
	__u32 ifindex;
	__u16 mtu;
	__u16 vlan_tag;
	bool rewrites;
	bool tunnelled;
	bool tunnel_checksum;
	__u8 zero;
	/* The number of namespaces that route the flow. */
	__u8 hops;
	__u8 dscp;
	/* The destination's place was learned, when the output's count of moves ended in this byte. */
	bool by_learning;
	__u8 moves;
	struct rewrite rewrite;
	struct tunnel tunnel;
};

struct flow {
	struct flow_key key;
	struct plan plan;
	__u64 seal;
	/* Hints, outside the seal. From renew_at on, the next packet takes the slow path. */
	__u64 renew_at;
	/* For people. The counts may miss packets that two cores forward at the same moment. */
	__u64 packets;
	__u64 bytes;
	/* CLOCK_MONOTONIC in nanoseconds. */
	__u64 confirmed_at;
	/* A packet is on its way from the uplink to the tunnel device, and later ones must not overtake it. */
	bool in_stack;
};

/* A flow may lie in either of two neighbouring entries. The loader sets the size and the mask. */
#define WAYS 2
const volatile __u32 flow_mask = 0;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, WAYS);
	__type(key, __u32);
	__type(value, struct flow);
} flows SEC(".maps");

/* Says whether the second word of any address is in use. Most flows are spared those words. */
INLINE bool key_is_wide(const struct flow_key *key)
{
	return key->tuple.ipv6 | WORD(key->input.peer, 1);
}

/* The ports, the protocol and the IP version: the key's last word without its DSCP. */
INLINE __u64 key_transport(const struct flow_key *key)
{
	return WORD(&key->tuple.source_port, 0) & ~(0xffULL << 40);
}

_Static_assert(offsetof(struct tuple, dscp) - offsetof(struct tuple, source_port) == 5, "key_transport hides the DSCP");

/* Leaves the DSCP out, so that all flows of one direction of a connection lie together. */
INLINE __u64 flow_hash(const struct node *node, const struct flow_key *key)
{
	__u64 hash = mix_words(mix_words(node->seed, &key->input, 2), key->destination_mac, 2);

	hash = mix(mix(hash, WORD(key->tuple.source, 0)), WORD(key->tuple.destination, 0));
	if (key_is_wide(key))
		hash = mix(mix(mix(hash, WORD(key->input.peer, 1)), WORD(key->tuple.source, 1)),
			   WORD(key->tuple.destination, 1));
	return mix(hash, key_transport(key));
}

INLINE struct flow *flow_at(__u64 hash, __u32 way)
{
	__u32 index = (hash & flow_mask) ^ way;

	return bpf_map_lookup_elem(&flows, &index);
}

INLINE struct flow *flow_find(__u64 hash, const struct flow_key *key)
{
	UNROLLED
	for (__u32 way = 0; way < WAYS; way++) {
		struct flow *flow = flow_at(hash, way);

		if (flow && words_equal(&flow->key, key, WORDS(*key)))
			return flow;
	}
	return NULL;
}

/* Copies only the parts that the plan uses, and returns their seal. */
INLINE __u64 copy_plan(__u64 hash, const struct flow_key *key, struct plan *to, const struct plan *from)
{
	hash = copy_sealed(hash + key->tuple.dscp, to, from, offsetof(struct plan, rewrite) / sizeof(__u64));
	if (READ_ONCE(to->rewrites))
		hash = copy_sealed(hash, &to->rewrite, &from->rewrite, WORDS(to->rewrite));
	if (READ_ONCE(to->tunnelled))
		hash = copy_sealed(hash, &to->tunnel, &from->tunnel, WORDS(to->tunnel));
	return hash;
}

INLINE bool ticket_valid(void *map, const struct ticket *ticket)
{
	const __u32 *generation = bpf_map_lookup_elem(map, &ticket->slot);

	return generation && READ_ONCE(*generation) == ticket->generation;
}

/* Copies the flow's plan and says whether its lease holds. */
INLINE bool flow_leased(const struct flow *flow, __u64 hash, const struct flow_key *key, __u64 now, struct plan *plan)
{
	if (copy_plan(hash, key, plan, &flow->plan) != READ_ONCE(flow->seal) || now >= plan->expires)
		return false;
	if (!ticket_valid(&generations, &plan->input) || !ticket_valid(&generations, &plan->output))
		return false;
	if (plan->by_learning && (__u8)generation_in(&moves, plan->output.slot) != plan->moves)
		return false;
	return !plan->hops || (ticket_valid(&router_generations, &plan->rewrite.router) &&
			       generation_in(&generations, SLOT_TRANSIT) == plan->rewrite.transit_generation);
}

/* Stores a lease. A running one is never evicted, so a guest that opens many flows displaces nobody. */
INLINE bool flow_store(const struct node *node, const struct flow_key *key, const struct plan *plan, __u64 now)
{
	__u64 hash = flow_hash(node, key);
	struct flow *flow = flow_find(hash, key);

	if (!flow) {
		struct flow *first = flow_at(hash, 0), *second = flow_at(hash, 1);

		if (!first || !second)
			return false;
		flow = first->plan.expires <= second->plan.expires ? first : second;
		if (now < flow->plan.expires)
			return false;
		flow->key = *key;
		flow->in_stack = false;
		flow->packets = flow->bytes = 0;
	}
	flow->confirmed_at = bpf_ktime_get_coarse_ns();
	flow->renew_at = plan->expires - node->lease_jiffies / 4;
	flow->seal = copy_plan(hash, key, &flow->plan, plan);
	return true;
}

/* Ends the leases of key under every DSCP, and says whether the cache remembered one, running or not. */
INLINE bool flow_end(__u64 hash, const struct flow_key *key)
{
	bool remembered = false;

	UNROLLED
	for (__u32 way = 0; way < WAYS; way++) {
		struct flow *flow = flow_at(hash, way);

		if (flow && words_equal(&flow->key, key, WORDS(*key) - 1) &&
		    key_transport(&flow->key) == key_transport(key)) {
			flow->plan.expires = 0;
			remembered = true;
		}
	}
	return remembered;
}
