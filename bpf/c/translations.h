/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * SNAT and port forwarding, where a router's conntrack chooses for each connection. The programs ask, and the L3
 * agent reads the translation from conntrack. It only feeds the prediction, so the slow path still has to confirm it.
 *
 * Taking the ports from whatever packet comes out would need no agent, but then a guest could have its own note
 * confirmed by a neighbour's packet, and would send from the neighbour's port.
 */
#pragma once

#include "parse.h"
#include "hash.h"

struct ends {
	__u8 source[4];
	__u8 destination[4];
	__u16 destination_port;
	__u16 source_port;
} ALIGNED(4);

/* One direction of a connection, as it enters a router. A result is for one generation of the router. */
struct nat_lookup {
	struct slot_generation router;
	struct ends ends;
	__u32 protocol;
} ALIGNED(8);

struct translation {
	/* CLOCK_MONOTONIC in nanoseconds. Until then conntrack keeps the entry, and gives its port to nobody else. */
	__u64 valid_until;
	__u64 renew_at;
	struct ends ends;
};

/* Only the agent inserts, and at a limited rate, so that an entry outlasts its validity whatever guests send. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__type(key, struct nat_lookup);
	__type(value, struct translation);
} translations SEC(".maps");

#define LOOKUP_RING_SIZE (1 << 16)

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, LOOKUP_RING_SIZE);
} questions SEC(".maps");

/* A look-up that has no result yet, by its hash. */
struct pending_lookup {
	__u64 retry_at;
	__u32 tag;
	__u32 tries;
};

#define PENDING_LOOKUPS 16384
#define FIRST_PAUSE_NS (1ULL << 23)
#define MAX_DOUBLINGS 8
#define REMINDER_NS 500000000

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, PENDING_LOOKUPS);
	__type(key, __u32);
	__type(value, struct pending_lookup);
} inquiries SEC(".maps");

/* Asks from a flow's second packet on, at pauses that grow from 8 ms to 2 s. Most of the ring is left to renewals. */
INLINE void request_lookup(const struct node *node, struct nat_lookup *lookup, __u64 now)
{
	__u64 hash = mix_words(node->seed, lookup, WORDS(*lookup));
	struct pending_lookup *pending = bpf_map_lookup_elem(&inquiries, &(__u32){ hash % PENDING_LOOKUPS });

	if (!pending)
		return;
	if (pending->tag != hash >> 32) {
		*pending = (struct pending_lookup){ .tag = hash >> 32 };
	} else if (now >= pending->retry_at && bpf_ringbuf_query(&questions, BPF_RB_AVAIL_DATA) < LOOKUP_RING_SIZE / 4) {
		pending->retry_at = now + (FIRST_PAUSE_NS << MIN(pending->tries, MAX_DOUBLINGS));
		pending->tries++;
		bpf_ringbuf_output(&questions, lookup, sizeof(*lookup), 0);
	}
}

/* Returns the translation if there is a valid one, and asks for the next in good time. */
INLINE const struct translation *valid_translation(const struct node *node, struct nat_lookup *lookup)
{
	struct translation *found = bpf_map_lookup_elem(&translations, lookup);
	__u64 now = bpf_ktime_get_coarse_ns();

	if (!found || now >= found->valid_until) {
		request_lookup(node, lookup, now);
		return NULL;
	}
	if (now >= found->renew_at) {
		found->renew_at = now + REMINDER_NS;
		bpf_ringbuf_output(&questions, lookup, sizeof(*lookup), 0);
	}
	return found;
}

INLINE void ends_of(struct ends *ends, const struct tuple *tuple)
{
	IP(ends->source) = IP(tuple->source);
	IP(ends->destination) = IP(tuple->destination);
	PORTS(ends) = PORTS(tuple);
}

/*
 * Gives out the ends that the router gives to in, and says whether they are known. Unless a lease is to rest on
 * them, an old translation will do and no new one is asked for.
 */
INLINE bool translate_connection(const struct node *node, const struct slot_generation *router, const struct tuple *in,
				 struct tuple *out, bool for_lease)
{
	struct nat_lookup lookup = { .router = *router, .protocol = in->protocol };
	const struct translation *found;

	ends_of(&lookup.ends, in);
	found = for_lease ? valid_translation(node, &lookup) : bpf_map_lookup_elem(&translations, &lookup);
	if (!found)
		return false;
	IP(out->source) = IP(found->ends.source);
	IP(out->destination) = IP(found->ends.destination);
	PORTS(out) = PORTS(&found->ends);
	return true;
}
