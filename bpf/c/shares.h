/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What each sender has lately taken of the fast path, so that a busy one pays for itself. Only misses write here. */
#pragma once

#include "parse.h"
#include "hash.h"

/* The counts are estimates: cores update them without a lock, and two senders may have one share. */
struct share {
	/* The time, in leases. */
	__u32 period;
	__u32 notes;
	/* Halves with each period. A sender renews each of its leases in about every one. */
	__u32 leases;
};

#define SHARES 8192

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SHARES);
	__type(key, __u32);
	__type(value, struct share);
} shares SEC(".maps");

/* The last four bytes of the source MAC. */
INLINE __u32 key_mac_tail(const struct flow_key *key)
{
	return ((const __u32 *)key->destination_mac)[2];
}

INLINE bool is_provider_vlan(const struct place *place)
{
	struct attachment_key key = key_on(place->ifindex, place->segment);

	return place->segment && bpf_map_lookup_elem(&segments, &key);
}

/* A sender is a device, or a MAC behind a tunnel or a VLAN. A guest cannot become several by changing its MAC or its tag. */
INLINE __u16 sender_of(const struct node *node, const struct flow_key *key)
{
	if (!is_tunnel(&key->input) && !is_provider_vlan(&key->input))
		return mix(node->seed, key->input.ifindex) % SHARES;
	return mix(mix(node->seed, WORD(&key->input, 0)), *(const __u16 *)key->source_mac | (__u64)key_mac_tail(key) << 16) % SHARES;
}

INLINE struct share *share_of(const struct node *node, __u32 sender, __u64 now)
{
	struct share *share = bpf_map_lookup_elem(&shares, &sender);
	__u32 period = now / node->lease_jiffies;

	if (share && share->period != period) {
		share->leases = share->period + 1 == period ? share->leases / 2 : 0;
		share->notes = 0;
		share->period = period;
	}
	return share;
}

INLINE __u32 leases_of(const struct node *node, __u32 sender, __u64 now)
{
	const struct share *share = share_of(node, sender, now);

	return share ? share->leases : 0;
}
