/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The roles of fragments. OVS goes by the mark of the fragment that completes a packet, which shows no ports. Someone could
 * send the first fragments of two packets under one id, to have the kernel keep one and the other lend it its role. So every
 * first fragment is remembered for longer than the kernel keeps it, and a role counts only if it is the packet's only one.
 */
#pragma once

#include "stamps.h"
#include "track.h"

/* The kernel waits 30 s for the rest of an IPv4 packet, and 60 s in IPv6. */
#define FRAGMENT_LIFE COARSE_SECONDS(70)
#define FRAGMENT_SETS (1 << 16)
#define FRAGMENT_WAYS 7

/* An entry has part of the packet's hash, the role, and in its low half the time at which it ends. */
#define FRAGMENT_ROLE_SHIFT 32
#define FRAGMENT_TAG_SHIFT 35

struct fragment_set {
	__u64 entry[FRAGMENT_WAYS];
	/* Until then, a first fragment that found no room may still be in the kernel. */
	__u64 lost_until;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, FRAGMENT_SETS);
	__type(key, __u32);
	__type(value, struct fragment_set);
} fragments SEC(".maps");

/* Another core may have read the clock a moment later. */
INLINE bool fragment_lives(__u32 until, __u32 now)
{
	return until - now - 1 < FRAGMENT_LIFE + COARSE_SECONDS(1);
}

INLINE struct fragment_set *fragment_set_of(__u64 hash)
{
	return bpf_map_lookup_elem(&fragments, &(__u32){ hash % FRAGMENT_SETS });
}

/*
 * The first set to overflow stops all UDP from opening, while nearly every other still has room. New flows then go to
 * conntrack, and need no hints.
 */
__noinline int note_first_fragment(__u64 hash, __u64 role, __u32 now)
{
	__u64 entry = hash >> FRAGMENT_TAG_SHIFT << FRAGMENT_TAG_SHIFT | role << FRAGMENT_ROLE_SHIFT | (__u32)(now + FRAGMENT_LIFE);
	struct fragment_set *set = fragment_set_of(hash);

	if (!set)
		return 0;
	UNROLLED
	for (int way = 0; way < FRAGMENT_WAYS; way++) {
		__u64 old = READ_ONCE(set->entry[way]);

		if ((!fragment_lives(old, now) || !((old ^ entry) >> FRAGMENT_ROLE_SHIFT)) &&
		    __sync_val_compare_and_swap(&set->entry[way], old, entry) == old)
			return 0;
	}
	set->lost_until = opening_value.fragments_lost_until = now + FRAGMENT_LIFE;
	return 0;
}

INLINE bool fragments_have_room(__u32 now)
{
	return !fragment_lives(READ_ONCE(opening_value.fragments_lost_until), now);
}

/* first is the role of a first fragment, or ROLE_RELATED for a later one. */
__noinline enum role role_of_fragment(const struct tuple *tuple, __u32 zone, __u32 id, enum role first)
{
	const struct fragment_set *set;
	__u32 now = coarse_time(), roles = 0;
	__u64 hash;

	if (!tuple)
		return ROLE_UNKNOWN;
	/* IPv6 tells fragmented packets apart without their protocol. */
	hash = mix(pair_hash(zone, tuple->source, tuple->destination, tuple->ipv6), id | (__u64)(tuple->ipv6 ? 0 : tuple->protocol) << 32);
	if (first != ROLE_RELATED)
		note_first_fragment(hash, first, now);
	set = fragment_set_of(hash);
	if (!set || fragment_lives(READ_ONCE(set->lost_until), now))
		return ROLE_UNKNOWN;
	UNROLLED
	for (int way = 0; way < FRAGMENT_WAYS; way++) {
		__u64 entry = READ_ONCE(set->entry[way]);

		if (!((entry ^ hash) >> FRAGMENT_TAG_SHIFT) && fragment_lives(entry, now))
			roles |= 1 << (entry >> FRAGMENT_ROLE_SHIFT & 7);
	}
	return roles == 1 << ROLE_ORIGINAL ? ROLE_ORIGINAL : roles == 1 << ROLE_REPLY ? ROLE_REPLY :
	       roles == 1 << ROLE_INVALID ? ROLE_INVALID : ROLE_UNKNOWN;
}
