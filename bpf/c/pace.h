/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Which misses are worth predicting. Noting and confirming cost more than a hit does, and are wasted on a flow that
 * the slow path treats in some other way, or that sends too seldom to use its lease.
 */
#pragma once

#include "cache.h"

/* A sender may have this many notes in each lease's time, whatever its flows are like. */
#define FREE_NOTES 1024
#define LAST_SEEN_ENTRIES (1 << 18)

/* When a packet last missed, in jiffies, by its flow's hash. Flows that collide only look busier than they are. */
struct last_seen {
	__u16 time[32];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, LAST_SEEN_ENTRIES / 32);
	__type(key, __u32);
	__type(value, struct last_seen);
} sightings SEC(".maps");

INLINE __u16 *last_seen_of(__u64 hash)
{
	struct last_seen *some = bpf_map_lookup_elem(&sightings, &(__u32){ hash % LAST_SEEN_ENTRIES / 32 });

	return some ? &some->time[hash % 32] : NULL;
}

/*
 * The flows whose further packets in one jiffy are known not to be worth noting, so that those cost little more than their
 * look-up. An entry is the flow's hash and that jiffy, and below them the slot of its port, or zero.
 */
#define DEFERRALS 1024

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, DEFERRALS);
	__type(key, __u32);
	__type(value, __u64);
} deferrals SEC(".maps");

INLINE __u64 *deferral_of(__u64 hash)
{
	return bpf_map_lookup_elem(&deferrals, &(__u32){ (hash >> 32) % DEFERRALS });
}

/* Returns the slot if the flow is one of those, and otherwise SLOTS or more. */
INLINE __u64 deferred_slot(__u64 hash, __u64 now)
{
	const __u64 *deferral = deferral_of(hash);

	return deferral ? READ_ONCE(*deferral) ^ (hash ^ now) * SLOTS : SLOTS;
}

INLINE void defer(const struct place *input, __u64 hash, __u64 now)
{
	const struct device *device = is_tunnel(input) ? NULL : device_at(key_on(input->ifindex, input->segment));
	__u64 *deferral = deferral_of(hash);

	if (deferral)
		*deferral = (hash ^ now) * SLOTS | (device ? device->attachment.slot : 0);
}

/* A SYN announces more packets, so the next one is noted however soon it comes. */
INLINE void expect_more(__u64 hash, __u64 now)
{
	__u16 *last = last_seen_of(hash);
	__u64 *deferral = deferral_of(hash);

	if (last)
		*last = now - 1;
	if (deferral && deferred_slot(hash, now) < SLOTS)
		*deferral = 0;
}

/* Beyond its free notes, a sender gets one in each jiffy for each flow that would have hit had it had a lease. */
INLINE bool worth_noting(const struct node *node, const struct flow_key *key, __u64 hash, __u64 now)
{
	struct share *share = share_of(node, sender_of(node, key), now);
	__u16 *last = last_seen_of(hash), pause;

	if (!share || !last)
		return true;
	pause = now - *last;
	if (pause)
		*last = now;
	if (share->notes < FREE_NOTES) {
		share->notes++;
		return true;
	}
	if (!pause)
		defer(&key->input, hash, now);
	return pause && pause < node->lease_jiffies - renewal_margin(node);
}
