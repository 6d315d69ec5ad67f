/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Notes: packets that are on their way through the slow path, filed under what should come out of it. */
#pragma once

#include "cache.h"

/* The source MAC is checked apart, because with distributed routers it depends on where the packet leaves. */
struct expected {
	__u64 network;
	struct tuple tuple;
	__u32 stamp;
	__u16 id;
	__u16 ttl;
};

struct prediction {
	/* In jiffies. A lease runs from here. */
	__u64 written;
	struct slot_generation input;
	/* The output's generation must not be newer than this, or the packet met its old policy. */
	__u32 newest_generation;
	__u8 source_mac[6];
	/* The least of the input's and a router's. The userspace datapath takes in no more than a device's MTU. */
	__u16 mtu;
	struct zone input_zone;
	/* The rest is zero unless the packet crosses a router. */
	__u32 transit_generation;
	struct slot_generation router;
	__u32 router_key;
	__u8 hops;
	/* If the packet leaves the node, it does so from the node's DVR MAC. */
	bool distributed;
	/* What a path from the input needs checked. Zero if it may have none. */
	__u8 checks;
	/* The packet is of an opened connection, which needs no lease of its own. */
	bool hinted;
	/* That of the input's network. */
	__u16 zone;
	/* These two are as in struct rewrite. */
	__u8 crossings;
	__u8 filters;
};

_Static_assert(WORDS(struct flow_key) <= MAX_WORDS, "the checksum must cover the largest object");

struct note {
	struct expected expected;
	/* The packet as it came in. */
	struct flow_key key;
	struct prediction prediction;
	__u64 checksum;
};

/* A note is needed for microseconds. One that is overwritten only costs its flow another slow packet. */
#define NOTES 8192

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, NOTES);
	__type(key, __u32);
	__type(value, struct note);
} notes SEC(".maps");

INLINE void expect(struct expected *expected, __u64 network, const struct packet *packet)
{
	expected->network = network;
	expected->tuple = packet->key.tuple;
	expected->stamp = packet->stamp;
	expected->id = packet->id;
	expected->ttl = packet->ttl;
}

INLINE __u64 note_hash(const struct node *node, const struct expected *expected)
{
	return mix_words(node->seed, expected, WORDS(*expected));
}

INLINE struct note *note_at(__u64 hash)
{
	return bpf_map_lookup_elem(&notes, &(__u32){ hash % NOTES });
}

INLINE bool note_fresh(const struct node *node, __u64 written, __u64 now)
{
	return now - written <= node->lease_jiffies / 2;
}

/*
 * Files a prediction. If two inputs expect the same packet, nobody can tell whose came out. The note is then
 * spoilt, and stays so while either of them keeps trying.
 */
INLINE enum outcome note_write(const struct node *node, const struct expected *expected, const struct flow_key *key,
			       const struct prediction *prediction)
{
	__u64 hash = note_hash(node, expected);
	struct note *note = note_at(hash);
	struct prediction *old;

	if (!note)
		return MISS_unconfirmed;
	old = &note->prediction;
	if (note_fresh(node, old->written, prediction->written) &&
	    words_equal(&note->expected, expected, WORDS(*expected)) &&
	    !words_equal(&note->key, key, WORDS(*key))) {
		note->key.tuple.protocol = 0; /* Breaks the checksum, and equals no input's key. */
		old->written = prediction->written;
		return MISS_contested;
	}
	note->expected = *expected;
	hash = copy_checksummed(hash, &note->key, key, WORDS(*key));
	note->checksum = copy_checksummed(hash, old, prediction, WORDS(*old));
	return HIT;
}

/* Copies the key and the prediction of a packet that came out, and returns its note, or NULL. */
INLINE struct note *note_read(const struct node *node, const struct expected *seen, __u64 now,
			      struct flow_key *key, struct prediction *prediction)
{
	__u64 hash = note_hash(node, seen);
	struct note *note = note_at(hash);

	if (!note || !words_equal(&note->expected, seen, WORDS(*seen)))
		return NULL;
	hash = copy_checksummed(hash, key, &note->key, WORDS(*key));
	if (copy_checksummed(hash, prediction, &note->prediction, WORDS(*prediction)) != READ_ONCE(note->checksum))
		return NULL;
	return note_fresh(node, prediction->written, now) ? note : NULL;
}

INLINE void note_spend(struct note *note)
{
	note->prediction.written = 0;
}
