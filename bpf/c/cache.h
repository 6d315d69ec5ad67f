/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The cache of leases: what the slow path was seen to do, and for how long that may be repeated. A flow's lease is for
 * one direction of one connection, and stands for its permission too. A path's lease is for all that is switched from
 * one MAC to another, or routed from one address to another. Each packet on a path needs permission of its own (open.h).
 */
#pragma once

#include "overload.h"
#include "router.h"
#include "shares.h"
#include "translations.h"
#include "tunnel.h"

/* What the slow path changed in the flow's packets. The generations are for routed flows, the ends for IPv4. */
struct rewrite {
	struct slot_generation router;
	__u8 destination_mac[6];
	__u8 source_mac[6];
	__u32 transit_generation;
	struct ends ends;
	/* For a routed path, whose ends are on two networks: the share of the plan's checks that each of them calls for. */
	__u8 input_checks;
	__u8 output_checks;
	/* Zero unless the router has metering labels (meters.h). */
	__u8 crossings;
	/* The filters of the devices by which a path enters and leaves its router (filters.h). */
	__u8 filters;
};

/* What a packet has to pass before it may take a path. */
enum check {
	CHECK_PATH = 1,
	/* The rules of the port at that end. */
	CHECK_INPUT = 2,
	CHECK_OUTPUT = 4,
	/* One of them is stateful, or there is a router to keep track for. */
	CHECK_CONNECTION = 8,
	/* The router would see both directions of the connection. */
	CHECK_ROUTER = 16,
	/* Its conntrack chooses a translation for each connection. */
	CHECK_TRANSLATION = 32,
	/* It keeps some connections out of the fast path. */
	CHECK_EXCLUSIONS = 64,
};

/* Returns the checks that one end of a path calls for, or zero if it may have no path. A segment has no device. */
INLINE __u8 checks_at(const struct attachment *end, const struct device *device, enum check rules)
{
	if (!end->has_paths)
		return 0;
	if (!device)
		return CHECK_PATH;
	return CHECK_PATH | (device->any_source ? 0 : rules) | (device->zone.id ? CHECK_CONNECTION : 0);
}

struct plan {
	/* In jiffies. */
	__u64 expires;
	struct slot_generation input;
	struct slot_generation output;
	__u32 ifindex;
	__u16 mtu;
	__u16 vlan_tag;
	bool rewrites;
	__u8 encapsulation;
	bool tunnel_checksum;
	/* Zero for a flow. */
	__u8 checks;
	/* The number of namespaces that route the flow. */
	__u8 hops;
	__u8 dscp;
	/* The destination's place was learned, when the output's count of moves ended in this byte. */
	bool by_learning;
	__u8 moves;
	struct rewrite rewrite;
	struct tunnel tunnel;
};

/* Those of the networks at a path's ends. No port would vouch for a connection in a wrong one. */
struct path_zones {
	__u16 input;
	__u16 output;
} ALIGNED(4);

struct flow {
	struct flow_key key;
	struct plan plan;
	__u64 checksum;
	/* Hints, outside the checksum. In this many last jiffies of the lease, the next packet takes the slow path. */
	__u32 renewal_margin;
	__u16 sender;
	/* A packet is on its way from the uplink to the tunnel device, and later ones must not overtake it. */
	bool in_stack;
	/* The overload_period in which a packet last went to renew the lease. */
	__u8 last_renewal;
	/* For people. The counts may miss packets that two cores forward at the same moment. */
	__u64 packets;
	__u64 bytes;
	/* By coarse_time. */
	__u32 confirmed_at;
	union {
		/* TCP: the index of the flow's stream. */
		__u32 stream;
		/* UDP: when conntrack begins to give the connection its long timeout, in jiffies. Zero if unknown. */
		__u32 matures;
		struct path_zones zones;
	};
};

_Static_assert(sizeof(struct flow) == 256, "an entry is four cache lines");

/* A flow may lie in either of two neighbouring entries. The loader sets the size and the mask. */
#define WAYS 2
const volatile __u32 flow_mask = 0;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, WAYS);
	__type(key, __u32);
	__type(value, struct flow);
} flows SEC(".maps");

/* Says whether any address has more than four bytes. Most flows are spared the rest. */
INLINE bool key_is_wide(const struct flow_key *key)
{
	return key->tuple.ipv6 | WORD(key->input.peer, 0) >> 32 | WORD(key->input.peer, 1);
}

/* The ports, the protocol and the IP version: the key's last word without its DSCP. */
INLINE __u64 key_transport(const struct flow_key *key)
{
	return PORTS(&key->tuple) | (__u64)key->tuple.protocol << 32 | (__u64)key->tuple.ipv6 << 40;
}

INLINE __u64 path_hash(const struct node *node, const struct flow_key *key)
{
	__u64 hash = mix(mix(node->seed + key->tuple.ipv6, WORD(&key->input, 0)), WORD(key->destination_mac, 0));

	return mix(hash, key_mac_tail(key) | WORD(key->input.peer, 0) << 32);
}

/* Goes on from the path's hash. It leaves the DSCP out, so that all flows of one direction of a connection lie together. */
INLINE __u64 flow_hash_from(__u64 hash, const struct flow_key *key)
{
	/* IPv4 addresses fill half a word, and share one. */
	hash = mix(hash, WORD(key->tuple.source, 0) ^ WORD(key->tuple.destination, 0) << 32);
	if (key_is_wide(key))
		hash = mix_words(mix_words(hash, key->input.peer, 2), key->tuple.source + sizeof(__u64), 3);
	return mix(hash, key_transport(key));
}

INLINE __u64 flow_hash(const struct node *node, const struct flow_key *key)
{
	return flow_hash_from(path_hash(node, key), key);
}

/* What a port's or an IPv4 packet's key leaves zero is zero in its equals. */
INLINE bool same_path(const struct flow_key *a, const struct flow_key *key)
{
	return same_word(&a->input, &key->input) && same_word(a->destination_mac, key->destination_mac) &&
	       key_mac_tail(a) == key_mac_tail(key) && (!is_tunnel(&key->input) || address_equal(a->input.peer, key->input.peer));
}

/* Compares everything but the DSCP. */
INLINE bool same_connection(const struct flow_key *a, const struct flow_key *key)
{
	if (PORTS(&a->tuple) != PORTS(&key->tuple) || !same_path(a, key) ||
	    !same_word(a->tuple.source, key->tuple.source) || !same_word(a->tuple.destination, key->tuple.destination) ||
	    a->tuple.protocol != key->tuple.protocol || a->tuple.ipv6 != key->tuple.ipv6)
		return false;
	return !key->tuple.ipv6 || (WORD(a->tuple.source, 1) == WORD(key->tuple.source, 1) &&
				    WORD(a->tuple.destination, 1) == WORD(key->tuple.destination, 1));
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

		if (flow && same_connection(&flow->key, key) && flow->key.tuple.dscp == key->tuple.dscp)
			return flow;
	}
	return NULL;
}

/* What a path's key has for a protocol. */
enum path_kind { PATH_SWITCHED = 0, PATH_ROUTED = IPPROTO_RAW };

/* Finds a switched path. Of the tuple, its key has only the DSCP and the IP version. */
INLINE struct flow *path_find(__u64 hash, const struct flow_key *key)
{
	__u32 kind = PATH_SWITCHED | key->tuple.dscp << 8 | key->tuple.ipv6 << 16;

	UNROLLED
	for (__u32 way = 0; way < WAYS; way++) {
		struct flow *path = flow_at(hash, way);

		if (path && *(const __u32 *)&path->key.tuple.protocol == kind && same_path(&path->key, key))
			return path;
	}
	return NULL;
}

/* A routed path's key has the addresses too, by which the router decides. */
INLINE void make_routed(struct flow_key *key)
{
	PORTS(&key->tuple) = 0;
	key->tuple.protocol = PATH_ROUTED;
}

INLINE struct flow *routed_path_find(const struct node *node, const struct flow_key *key, __u64 *hash)
{
	struct flow_key routed = *key;

	make_routed(&routed);
	*hash = flow_hash(node, &routed);
	return flow_find(*hash, &routed);
}

/* Copies only the parts that the plan uses, and returns their checksum. hash is that of its key, plus the DSCP. */
INLINE __u64 copy_plan(__u64 hash, struct plan *to, const struct plan *from)
{
	hash = copy_checksummed(hash, to, from, offsetof(struct plan, rewrite) / sizeof(__u64));
	if (READ_ONCE(to->rewrites))
		hash = copy_checksummed(hash, &to->rewrite, &from->rewrite, WORDS(to->rewrite));
	if (!READ_ONCE(to->encapsulation))
		return hash;
	hash = copy_checksummed(hash, &to->tunnel, &from->tunnel, offsetof(struct tunnel, source) / sizeof(__u64) + 1);
	if (READ_ONCE(to->tunnel.ipv6))
		return copy_checksummed(hash, &WORD(to->tunnel.source, 1), &WORD(from->tunnel.source, 1), 3);
	return copy_checksummed(hash, to->tunnel.destination, from->tunnel.destination, 1);
}

INLINE bool is_current(void *map, const struct slot_generation *held)
{
	const __u32 *generation = bpf_map_lookup_elem(map, &held->slot);

	return generation && READ_ONCE(*generation) == held->generation;
}

/* Says whether the lease of a plan that was copied whole holds. */
INLINE bool plan_holds(const struct plan *plan, __u64 now)
{
	if (now >= plan->expires)
		return false;
	if (!is_current(&generations, &plan->input) || !is_current(&generations, &plan->output))
		return false;
	if (plan->by_learning && (__u8)generation_in(&moves, plan->output.slot) != plan->moves)
		return false;
	return !plan->hops || (is_current(&router_generations, &plan->rewrite.router) &&
			       generation_in(&generations, SLOT_TRANSIT) == plan->rewrite.transit_generation);
}

INLINE __u32 renewal_margin(const struct node *node)
{
	return node->lease_jiffies / 4;
}

/* How many more leases than twice its own a sender has to see in another's hands before it takes one of them. */
#define FAIR_LEEWAY 16

INLINE bool has_far_more(__u32 leases, __u32 own_leases)
{
	return leases > 2 * own_leases + FAIR_LEEWAY;
}

/*
 * Returns an entry that a new flow may take, or NULL. A running lease gives way only if its sender has far more of
 * them, so a guest that opens many flows neither displaces the others nor locks them out.
 */
INLINE struct flow *flow_vacancy(const struct node *node, __u64 hash, __u32 own_leases, __u64 now)
{
	struct flow *first = flow_at(hash, 0), *second = flow_at(hash, 1), *oldest;
	__u32 first_leases, second_leases;

	if (!first || !second)
		return NULL;
	oldest = first->plan.expires <= second->plan.expires ? first : second;
	if (now >= oldest->plan.expires)
		return oldest;
	first_leases = leases_of(node, first->sender, now);
	second_leases = leases_of(node, second->sender, now);
	if (!has_far_more(MAX(first_leases, second_leases), own_leases))
		return NULL;
	return first_leases >= second_leases ? first : second;
}

/* Says whether a flow has been silent for longer than any lease, so that its next packet may begin a new connection. */
INLINE bool flow_lapsed(const struct flow *flow)
{
	return coarse_time() - flow->confirmed_at > COARSE_SECONDS(10);
}

/* Stores a lease and returns its entry, or NULL if there is no room. */
INLINE struct flow *flow_store(const struct node *node, __u64 hash, const struct flow_key *key, const struct plan *plan,
			       __u64 now)
{
	__u16 sender = sender_of(node, key);
	struct share *share = share_of(node, sender, now);
	struct flow *flow = flow_find(hash, key);

	if (!share)
		return NULL;
	if (!flow) {
		flow = flow_vacancy(node, hash, share->leases, now);
		if (!flow)
			return NULL;
		flow->key = *key;
		__builtin_memset(&flow->plan, 0, sizeof(flow->plan));
		flow->sender = sender;
		flow->in_stack = false;
		flow->packets = flow->bytes = 0;
		flow->matures = 0;
	} else if (flow_lapsed(flow)) {
		flow->matures = 0;
	}
	share->leases++;
	flow->confirmed_at = coarse_time();
	flow->renewal_margin = renewal_margin(node);
	flow->last_renewal = overload_period();
	flow->checksum = copy_plan(hash + key->tuple.dscp, &flow->plan, plan);
	return flow;
}

/* Ends the leases of key under every DSCP. */
INLINE void flow_end(__u64 hash, const struct flow_key *key)
{
	UNROLLED
	for (__u32 way = 0; way < WAYS; way++) {
		struct flow *flow = flow_at(hash, way);

		if (flow && same_connection(&flow->key, key))
			flow->plan.expires = 0;
	}
}
