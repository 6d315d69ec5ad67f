/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Accelerated connections that were reset. Conntrack missed most of their packets, cannot tell that the RST was
 * genuine and may keep them for days, so the agents shorten the entries of those listed here.
 */
#pragma once

#include "note.h"

struct reset {
	/* CLOCK_MONOTONIC in nanoseconds. */
	__u64 time;
	__u64 input_network;
	/* The RST as it left, after any router. */
	__u64 output_network;
	struct tuple output;
	/* Zero if no router was crossed. */
	__u32 router_slot;
	__u32 zero;
};

/* Keyed by the RST's flow, without its DSCP. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 16384);
	__type(key, struct flow_key);
	__type(value, struct reset);
} resets SEC(".maps");

#define RESET_HINTS 4096
/* Far longer than the agents leave a record unread. */
#define RESET_HINT_NS 60000000000ULL

/* Until when "resets" may hold a flow with this hash. That spares most TCP misses a look-up there. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, RESET_HINTS);
	__type(key, __u32);
	__type(value, __u64);
} reset_hints SEC(".maps");

INLINE __u64 *reset_hint(__u64 hash)
{
	return bpf_map_lookup_elem(&reset_hints, &(__u32){ hash % RESET_HINTS });
}

/* Comes before reset_record. */
INLINE void reset_announce(__u64 hash)
{
	__u64 *until = reset_hint(hash);

	if (until)
		*until = bpf_ktime_get_coarse_ns() + RESET_HINT_NS;
}

INLINE void reset_record(struct flow_key *key, const struct expected *expected, __u32 router_slot, __u64 input_network)
{
	struct reset reset = {
		.time = bpf_ktime_get_coarse_ns(),
		.input_network = input_network,
		.output_network = expected->network,
		.output = expected->tuple,
		.router_slot = router_slot,
	};

	key->tuple.dscp = 0;
	bpf_map_update_elem(&resets, key, &reset, BPF_ANY);
}

/* The sender of an RST has spoken again: the RST was a stray, or the 5-tuple has a new connection. */
INLINE void reset_withdraw(__u64 hash, struct flow_key *key)
{
	const __u64 *until = reset_hint(hash);
	__u8 dscp = key->tuple.dscp;

	if (!until || bpf_ktime_get_coarse_ns() > *until)
		return;
	key->tuple.dscp = 0;
	if (bpf_map_lookup_elem(&resets, key))
		bpf_map_delete_elem(&resets, key);
	key->tuple.dscp = dscp;
}
