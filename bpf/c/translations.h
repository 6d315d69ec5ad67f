/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * SNAT and port forwarding, where a router's conntrack chooses for each connection. The programs ask, and the L3
 * agent reads the answer from conntrack. It only feeds the prediction, so the slow path still has to confirm it.
 *
 * Taking the ports from whatever packet comes out would need no agent, but then a guest could have its own note
 * confirmed by a neighbour's packet, and would send from the neighbour's port.
 */
#pragma once

#include "parse.h"
#include "seal.h"

struct ends {
	__u8 source[4];
	__u8 destination[4];
	__u16 destination_port;
	__u16 source_port;
} ALIGNED(4);

/* One direction of a connection, as it enters a router. An answer is for one generation of the router. */
struct question {
	struct ticket router;
	struct ends ends;
	__u32 protocol;
} ALIGNED(8);

struct translation {
	/* CLOCK_MONOTONIC in nanoseconds. Until then conntrack keeps the entry, and gives its port to nobody else. */
	__u64 valid_until;
	__u64 ask_again_at;
	struct ends ends;
};

/* Only the agent inserts, and at a limited rate, so that an entry outlasts its validity whatever guests send. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__type(key, struct question);
	__type(value, struct translation);
} translations SEC(".maps");

#define QUESTIONS_SIZE (1 << 16)

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, QUESTIONS_SIZE);
} questions SEC(".maps");

/* A question that has no answer yet, by its hash. */
struct inquiry {
	__u64 ask_at;
	__u32 tag;
	__u32 times_asked;
};

#define INQUIRIES 16384
#define FIRST_PAUSE_NS (1ULL << 23)
#define MAX_DOUBLINGS 8
#define REMINDER_NS 500000000

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, INQUIRIES);
	__type(key, __u32);
	__type(value, struct inquiry);
} inquiries SEC(".maps");

/* Asks from a flow's second packet on, at pauses that grow from 8 ms to 2 s. Most of the ring is left to renewals. */
INLINE void inquire(const struct node *node, struct question *question, __u64 now)
{
	__u64 hash = mix_words(node->seed, question, WORDS(*question));
	struct inquiry *inquiry = bpf_map_lookup_elem(&inquiries, &(__u32){ hash % INQUIRIES });

	if (!inquiry)
		return;
	if (inquiry->tag != hash >> 32) {
		*inquiry = (struct inquiry){ .tag = hash >> 32 };
	} else if (now >= inquiry->ask_at && bpf_ringbuf_query(&questions, BPF_RB_AVAIL_DATA) < QUESTIONS_SIZE / 4) {
		inquiry->ask_at = now + (FIRST_PAUSE_NS << MIN(inquiry->times_asked, MAX_DOUBLINGS));
		inquiry->times_asked++;
		bpf_ringbuf_output(&questions, question, sizeof(*question), 0);
	}
}

/* Returns the answer if there is a valid one, and asks for the next in good time. */
INLINE const struct translation *ask(const struct node *node, struct question *question)
{
	struct translation *answer = bpf_map_lookup_elem(&translations, question);
	__u64 now = bpf_ktime_get_coarse_ns();

	if (!answer || now >= answer->valid_until) {
		inquire(node, question, now);
		return NULL;
	}
	if (now >= answer->ask_again_at) {
		answer->ask_again_at = now + REMINDER_NS;
		bpf_ringbuf_output(&questions, question, sizeof(*question), 0);
	}
	return answer;
}

INLINE void ends_of(struct ends *ends, const struct tuple *tuple)
{
	IP(ends->source) = IP(tuple->source);
	IP(ends->destination) = IP(tuple->destination);
	PORTS(ends) = PORTS(tuple);
}

/*
 * Gives out the ends that the router gives to in, and says whether they are known. Unless a lease is to rest on
 * them, an old answer will do and no new one is asked for.
 */
INLINE bool translate_connection(const struct node *node, const struct ticket *router, const struct tuple *in,
				 struct tuple *out, bool for_lease)
{
	struct question question = { .router = *router, .protocol = in->protocol };
	const struct translation *answer;

	ends_of(&question.ends, in);
	answer = for_lease ? ask(node, &question) : bpf_map_lookup_elem(&translations, &question);
	if (!answer)
		return false;
	IP(out->source) = IP(answer->ends.source);
	IP(out->destination) = IP(answer->ends.destination);
	PORTS(out) = PORTS(&answer->ends);
	return true;
}
