/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * SNAT and port forwarding, where a router's conntrack chooses for each connection. The hooks in the router write down
 * what it was seen to do (natwatch.h). That only feeds the prediction, so the slow path still has to confirm it.
 *
 * A translation counts only while that of its answers leads back to it. If conntrack gives the port to another
 * connection, the first packet of that one overwrites the answers' entry, and so voids both. An entry that a concurrent
 * write has torn fails the same test.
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

/* One direction of a connection, as it enters a router in one of its generations. */
struct translation_key {
	struct slot_generation router;
	struct ends ends;
	__u32 protocol;
} ALIGNED(8);

struct translation {
	struct translation_key key;
	/* As the packets leave the router. */
	struct ends ends;
	/* By coarse_time. */
	__u32 seen;
};

/* Conntrack's shortest timeout, that of a reset connection. */
#define TRANSLATION_LIFE COARSE_SECONDS(10)

/* The loader sets the size and the mask. An entry that is overwritten costs its flow one more slow packet. */
const volatile __u32 translation_mask = 0;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct translation);
} translations SEC(".maps");

INLINE void ends_of(struct ends *ends, const struct tuple *tuple)
{
	IP(ends->source) = IP(tuple->source);
	IP(ends->destination) = IP(tuple->destination);
	PORTS(ends) = PORTS(tuple);
}

INLINE void set_ends(struct tuple *tuple, const struct ends *ends)
{
	IP(tuple->source) = IP(ends->source);
	IP(tuple->destination) = IP(ends->destination);
	PORTS(tuple) = PORTS(ends);
}

INLINE void ends_reverse(struct ends *to, const struct ends *from)
{
	IP(to->source) = IP(from->destination);
	IP(to->destination) = IP(from->source);
	PORTS(to) = PORTS(from) << 16 | PORTS(from) >> 16;
}

INLINE bool same_ends(const struct ends *a, const struct ends *b)
{
	return !((IP(a->source) ^ IP(b->source)) | (IP(a->destination) ^ IP(b->destination)) | (PORTS(a) ^ PORTS(b)));
}

INLINE struct translation *translation_at(const struct translation_key *key)
{
	return bpf_map_lookup_elem(&translations, &(__u32){ mix_words(this_node()->seed, key, WORDS(*key)) & translation_mask });
}

INLINE const struct translation *translation_of(const struct translation_key *key)
{
	const struct translation *found = translation_at(key);

	return found && words_equal(&found->key, key, WORDS(*key)) ? found : NULL;
}

INLINE void translation_write(const struct translation *translation)
{
	struct translation *entry = translation_at(&translation->key);

	if (entry)
		*entry = *translation;
}

/* Makes the translation of a connection's other direction. */
INLINE void translation_reverse(struct translation *back, const struct translation *there)
{
	*back = *there;
	ends_reverse(&back->key.ends, &there->ends);
	ends_reverse(&back->ends, &there->key.ends);
}

/* Fills in the ends of a translation that has its key, and says whether they are known. */
__noinline bool translation_find(struct translation *wanted, __u32 now)
{
	const struct translation *found = wanted ? translation_of(&wanted->key) : NULL;
	struct translation back;

	/* Another core may have read the clock later. */
	if (!found || now + 1 - found->seen > TRANSLATION_LIFE)
		return false;
	wanted->ends = found->ends;
	translation_reverse(&back, wanted);
	found = translation_of(&back.key);
	return found && same_ends(&found->ends, &back.ends);
}

/* Starts a look-up for a packet that enters a router. */
INLINE void translation_for(struct translation *wanted, const struct slot_generation *router, const struct tuple *in)
{
	*wanted = (struct translation){ .key = { .router = *router, .protocol = in->protocol } };
	ends_of(&wanted->key.ends, in);
}
