/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Stamps remember that something was seen lately, by its hash. One is never lost before its time. If two meet in a
 * place, that place answers yes for everything, so a flood can cause false alarms but can hide nothing.
 */
#pragma once

#include "connections.h"

/* Tags are odd. */
#define TAG_SEVERAL 2

/* In units of about a second. */
INLINE __u16 stamp_time(__u32 time)
{
	return time >> 6;
}

/* A stamp outlasts conntrack's entry for a UDP flow, with the time that the agent may have added to it. */
INLINE bool stamp_fresh(struct stamp stamp, __u32 now)
{
	__u32 timeout = MAX(opening_value.timeouts[STATE_UDP_STREAM], opening_value.timeouts[STATE_UDP_REPLIED]);
	__u16 life = MIN((timeout + COARSE_SECONDS(70)) >> 6, 0x7fff);

	return stamp.tag && (__u16)(stamp_time(now) + 1 - stamp.time) <= life;
}

INLINE struct stamp stamp_at(const struct stamp *at)
{
	__u32 word = READ_ONCE(*(const __u32 *)at);

	return (struct stamp){ .tag = word, .time = word >> 16 };
}

INLINE __u32 stamp_word(__u16 tag, __u16 time)
{
	return tag | (__u32)time << 16;
}

INLINE bool is_stamped(const struct stamp *at, __u64 hash, __u32 now)
{
	struct stamp stamp = stamp_at(at);

	return stamp_fresh(stamp, now) && (stamp.tag == tag_of(hash) || stamp.tag == TAG_SEVERAL);
}

INLINE void stamp(struct stamp *at, __u64 hash, __u32 now)
{
	struct stamp old = stamp_at(at);
	__u32 before = stamp_word(old.tag, old.time);
	__u32 after = stamp_word(old.tag == tag_of(hash) || !stamp_fresh(old, now) ? tag_of(hash) : TAG_SEVERAL, stamp_time(now));

	if (before != after && __sync_val_compare_and_swap((__u32 *)at, before, after) != before)
		*(__u32 *)at = stamp_word(TAG_SEVERAL, stamp_time(now));
}

/*
 * The programs cannot see conntrack, and nothing in a datagram says that it is the first. The answer to a flow that
 * OVS has admitted would open a connection backwards, in which the far end only replies and needs no ingress rule.
 * So every datagram that conntrack may have seen leaves a stamp, and a flow that has one does not open.
 */
INLINE struct stamp *datagram_stamp(struct bucket *bucket, __u64 hash)
{
	return &bucket->datagrams[(hash >> 40) % BUCKET_STAMPS];
}

INLINE void stamp_datagram(__u64 hash, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);

	if (bucket)
		stamp(datagram_stamp(bucket, hash), hash, now);
}

INLINE void renew_stamp(__u64 hash, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);

	if (bucket && is_stamped(datagram_stamp(bucket, hash), hash, now))
		stamp(datagram_stamp(bucket, hash), hash, now);
}

struct stamps {
	struct stamp stamp[16];
};

#define HEARD_STAMPS (1 << 16)

/*
 * By two addresses, of which the first has reached the second through a hook. Replies that come through a local router
 * instead would get no hint. Here a wrong yes is the worse error, so the newer of two stamps wins.
 */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, HEARD_STAMPS / 16);
	__type(key, __u32);
	__type(value, struct stamps);
} heard SEC(".maps");

INLINE struct stamp *heard_stamp(__u64 hash)
{
	struct stamps *some = bpf_map_lookup_elem(&heard, &(__u32){ hash % HEARD_STAMPS / 16 });

	return some ? &some->stamp[hash % 16] : NULL;
}

INLINE __u64 pair_hash(__u16 zone, const __u8 *from, const __u8 *to, bool ipv6)
{
	return end_hash(end_hash(this_node()->seed, from, zone, ipv6), to, 0, ipv6);
}

INLINE void note_heard(__u64 hash, __u32 now)
{
	__u32 *at = (__u32 *)heard_stamp(hash), word = stamp_word(tag_of(hash), stamp_time(now));

	if (at && *at != word)
		*at = word;
}

INLINE bool was_heard(__u64 hash, __u32 now)
{
	const struct stamp *at = heard_stamp(hash);

	return at && is_stamped(at, hash, now);
}

/* Says whether what the destination of a packet sends back has lately come through a hook. */
INLINE bool answers_are_heard(__u16 zone, const struct tuple *tuple, __u32 now)
{
	return was_heard(pair_hash(zone, tuple->destination, tuple->source, tuple->ipv6), now);
}

/* The same map has the SYNs that have entered a router. One that is repeated must not open: conntrack awaits its answer. */
INLINE __u64 syn_hash(__u64 connection_hash, const struct packet *packet)
{
	return mix(connection_hash, packet->stamp);
}
