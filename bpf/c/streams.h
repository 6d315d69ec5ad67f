/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * What conntrack would know of an accelerated TCP connection if it saw every segment. A stream is one direction of the
 * connection, as it enters the node. It is made with the connection's first lease at the latest, and outlasts it.
 * Every segment updates it, on either path. The agents read the streams, and correct conntrack's entries by them.
 *
 * A stream belongs to its input, so a guest cannot write another's. Cores write it without a lock.
 */
#pragma once

#include "cache.h"
#include "track.h"

enum stream_flag {
	STREAM_FIN = 1,
	/* Both directions have had a FIN. Conntrack sees the rest for itself. */
	STREAM_CLOSED = 2,
	STREAM_RESET = 4,
	/* The programs have been detached, and may have missed segments. */
	STREAM_STALE = 8,
};

struct stream {
	struct tuple tuple;
	/* A hit touches only the cache line with the ports and these. The sequence number after the last data. */
	__u32 end;
	__u32 ack;
	/* The size of the last data if it was sent twice running, or else zero. */
	__u16 repeated;
	bool window_closed;
	__u8 flags;
	/* The first value of end. */
	__u32 first;
	/* A keyed hash of the input and the tuple. Zero in a free entry. */
	__u64 tag;

	/* The index of the other direction. It counts only while that points back. */
	__u32 peer;
	/* By coarse_time, when a segment last took the slow path. Hits can follow for one lease at most. */
	__u32 seen;
	/* The entries that stand for the stream: in the router that it crosses, and in its input's zone. */
	__u32 router;
	struct zone zone;
	/* Counts the FINs and RSTs that did not fit the stream, and has the sequence number of the last. */
	__u32 strays;
	__u32 stray_sequence;
	/* Selects the flow's entries in the cache. */
	__u32 flow_hash;
	__u32 sender;
};

_Static_assert(sizeof(struct stream) == 96, "the fields of a hit must not straddle two cache lines");

/* The loader sets the size and the mask. An agent reads what an earlier build has left: a new layout needs a new name. */
#define STREAM_WAYS 4
const volatile __u32 stream_mask = 0;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, STREAM_WAYS);
	__type(key, __u32);
	__type(value, struct stream);
} streams SEC(".maps");

/* Is set for each run of streams that has one in use, so that the agents need not read the others. They clear it. */
enum stream_run { STREAM_RUN = 256 };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} stream_runs SEC(".maps");

/* By this time the agents have read a stream that has fallen silent. */
#define STREAM_READ_TIME COARSE_SECONDS(30)

INLINE struct stream *stream_at(__u32 index)
{
	return bpf_map_lookup_elem(&streams, &index);
}

INLINE __u32 stream_index(__u64 tag, __u32 way)
{
	return (tag & stream_mask) ^ way;
}

/*
 * Returns the tag of key's stream, or of the one that answers it from the same place. MACs and VLAN priorities are
 * left out, because an answer need not mirror them. So is a bond's leg: a physical network counts as one place.
 */
INLINE __u64 stream_tag(const struct node *node, const struct flow_key *key, const bool answer)
{
	const struct place *place = &key->input;
	const struct tuple *tuple = &key->tuple;
	struct attachment_key at = { place->ifindex, is_tunnel(place) ? place->segment : place->segment & VLAN_ID_MASK };
	const struct attachment *wire = is_tunnel(place) ? NULL : bpf_map_lookup_elem(&segments, &at);
	__u64 hash = mix(node->seed, wire ? wire->network : (__u32)at.ifindex | (__u64)at.id << 32);

	hash = mix_words(hash, place->peer, 2);
	hash = mix_words(hash, answer ? tuple->destination : tuple->source, 2);
	hash = mix_words(hash, answer ? tuple->source : tuple->destination, 2);
	return mix(hash, (answer ? ports_reversed(tuple) : PORTS(tuple)) | (__u64)tuple->ipv6 << 32) | 1ULL << 63;
}

#define NO_STREAM (~0U)

/* Returns an index, or NO_STREAM. */
__noinline __u32 stream_find(__u64 tag)
{
	UNROLLED
	for (__u32 way = 0; way < STREAM_WAYS; way++) {
		const struct stream *stream = stream_at(stream_index(tag, way));

		if (stream && stream->tag == tag)
			return stream_index(tag, way);
	}
	return NO_STREAM;
}

/*
 * Returns an index that a new stream may take, or NO_STREAM. The stream that has been silent longest gives way, once
 * the agents have read it. Until then it does so only as a lease would, if its sender has far more than its share.
 */
__noinline __u32 stream_vacancy(__u64 tag, __u32 sender)
{
	const struct node *node = this_node();
	__u32 now = coarse_time(), oldest = NO_STREAM, longest = 0, oldest_sender = 0;
	__u64 jiffies;

	UNROLLED
	for (__u32 way = 0; way < STREAM_WAYS; way++) {
		const struct stream *stream = stream_at(stream_index(tag, way));

		if (!stream || !stream->tag || stream->flags & STREAM_CLOSED)
			return stream_index(tag, way);
		if (now - stream->seen >= longest) {
			oldest = stream_index(tag, way);
			longest = now - stream->seen;
			oldest_sender = stream->sender;
		}
	}
	jiffies = bpf_jiffies64();
	if (longest > STREAM_READ_TIME || has_far_more(leases_of(node, oldest_sender, jiffies), leases_of(node, sender, jiffies)))
		return oldest;
	return NO_STREAM;
}

INLINE struct stream *peer_of(const struct stream *stream, __u32 index)
{
	struct stream *peer = stream_at(stream->peer);

	return peer && peer->tag && peer->peer == index ? peer : NULL;
}

INLINE void tuple_reverse(struct tuple *to, const struct tuple *from)
{
	*to = *from;
	address_copy(to->source, from->destination);
	address_copy(to->destination, from->source);
	PORTS(to) = ports_reversed(from);
}

INLINE struct stream *mark_run(struct stream *stream, __u32 index)
{
	__u64 *used = bpf_map_lookup_elem(&stream_runs, &(__u32){ index / STREAM_RUN });

	if (used)
		__sync_lock_test_and_set(used, 1);
	return stream;
}

/* Sets index to the stream with this tag, and returns it. One that is new has only its tag, its time and its sender. */
INLINE struct stream *stream_claim(__u64 tag, __u32 sender, __u32 *index)
{
	struct stream *stream = stream_at(*index = stream_find(tag));

	if (stream)
		return stream;
	stream = stream_at(*index = stream_vacancy(tag, sender));
	if (!stream)
		return NULL;
	__builtin_memset(stream, 0, sizeof(*stream));
	stream->tag = tag;
	stream->peer = NO_STREAM;
	stream->seen = coarse_time();
	stream->sender = sender;
	return mark_run(stream, *index);
}

/*
 * Sees to it that a segment which entered as key, and has left as sent, has a stream and one that answers it. Sets
 * index to the first and returns it, or NULL if there is no room. output is the port that it left by, if any.
 */
INLINE struct stream *streams_open(const struct node *node, const struct flow_key *key, const struct packet *sent,
				   const struct device *output, __u32 *index)
{
	__u32 sender = sender_of(node, key), peer_index;
	struct stream *stream = stream_claim(stream_tag(node, key, false), sender, index), *peer;

	if (!stream)
		return NULL;
	if (peer_of(stream, *index))
		return stream;
	stream->tuple = key->tuple;
	stream->end = bpf_ntohl(sent->stamp) + sent->payload;
	stream->ack = bpf_ntohl(sent->ack);
	if (stream->peer == NO_STREAM)
		stream->first = stream->end;

	peer = stream_claim(stream_tag(node, &sent->key, true), sender, &peer_index);
	if (!peer)
		return NULL;
	if (peer->peer == NO_STREAM) {
		tuple_reverse(&peer->tuple, &sent->key.tuple);
		peer->first = peer->end = stream->ack;
		peer->ack = bpf_ntohl(sent->stamp);
	}
	if (output)
		peer->zone = output->zone;
	peer->peer = *index;
	stream->peer = peer_index;
	return stream;
}

INLINE void stream_advance(struct stream *stream, const struct packet *packet)
{
	stream->ack = bpf_ntohl(packet->ack);
	stream->window_closed = !packet->window;
	if (packet->payload) {
		__u32 end = bpf_ntohl(packet->stamp) + packet->payload;

		stream->repeated = end == stream->end ? packet->payload : 0;
		stream->end = end;
	}
}

/* The index is outside the checksum, and the stream may have given way to another. */
INLINE void stream_hit(__u32 index, const struct packet *packet)
{
	struct stream *stream = stream_at(index);

	if (stream && PORTS(&stream->tuple) == PORTS(&packet->key.tuple))
		stream_advance(stream, packet);
}

/* An RST ends a connection if it has the number that its receiver expects, or follows right behind data in flight. */
INLINE bool reset_fits(const struct stream *stream, const struct stream *peer, __u32 sequence)
{
	return sequence == peer->ack || (sequence == stream->end && sequence - peer->ack < SEQUENCE_WINDOW);
}

INLINE bool segment_fits(const struct stream *stream, const struct stream *peer, const struct packet *packet)
{
	__u32 sequence = bpf_ntohl(packet->stamp), ack = bpf_ntohl(packet->ack);

	/* If a stream has missed much, while its input had no hooks, the FIN fits when it is sent again. */
	if (packet->tcp_flags & TCP_FIN && stream->strays && sequence == stream->stray_sequence)
		return true;
	return (is_near(sequence, stream->end) || is_near(sequence, peer->ack)) &&
	       (is_near(ack, stream->ack) || is_near(ack, peer->end));
}

/*
 * Conntrack judges an RST by the last ACK that it could follow, and 2 GiB later takes a genuine one for an old one.
 * The agents turn that check off in good time, unless the stream is very fast or they are away. Says whether this is
 * such an RST, which then goes by its lease, and notes it.
 */
__noinline bool reset_outruns_conntrack(__u32 index, __u32 ports, __u32 sequence)
{
	struct stream *stream = stream_at(index);
	const struct stream *peer;

	if (!stream || PORTS(&stream->tuple) != ports)
		return false;
	peer = peer_of(stream, index);
	if (!peer || !reset_fits(stream, peer, sequence) || sequence - stream->first + SEQUENCE_WINDOW < 1U << 30)
		return false;
	/* No agent could close the entry for it. */
	if (stream->zone.userspace | peer->zone.userspace)
		return false;
	stream->flags |= STREAM_RESET;
	return true;
}

/* Has the stream's next segment take the slow path. */
INLINE void stream_end_leases(const struct stream *stream)
{
	UNROLLED
	for (__u32 way = 0; way < WAYS; way++) {
		struct flow *flow = flow_at(stream->flow_hash, way);

		if (flow && PORTS(&flow->key.tuple) == PORTS(&stream->tuple))
			flow->plan.expires = 0;
	}
}

/*
 * Follows a segment that takes the slow path. Says whether it is a stray FIN or RST that the userspace datapath's
 * conntrack would refuse if it could check sequence numbers.
 */
INLINE bool stream_observe(const struct node *node, const struct packet *packet)
{
	__u32 index, sequence = bpf_ntohl(packet->stamp);
	struct stream *stream, *peer;
	__u8 flags = packet->tcp_flags;

	if (packet->key.tuple.protocol != IPPROTO_TCP || !(flags & (TCP_SYN | TCP_RST | TCP_ACK)))
		return false;
	index = stream_find(stream_tag(node, &packet->key, false));
	stream = stream_at(index);
	if (!stream)
		return false;
	peer = peer_of(stream, index);
	if (!peer || flags & TCP_SYN || stream->flags & STREAM_STALE) {
		/* The next lease makes both anew. */
		if (peer) {
			stream_end_leases(peer);
			peer->tag = 0;
		}
		stream->tag = 0;
		return false;
	}

	if (!(flags & TCP_RST ? reset_fits(stream, peer, sequence) : segment_fits(stream, peer, packet))) {
		if (!(flags & (TCP_FIN | TCP_RST)) || stream->flags || sequence == stream->end)
			return false;
		stream->strays++;
		stream->stray_sequence = sequence;
		return stream->zone.userspace | peer->zone.userspace;
	}
	stream->seen = coarse_time();
	if (flags & TCP_RST)
		stream->flags |= STREAM_RESET;
	else
		stream_advance(stream, packet);
	if (flags & TCP_FIN) {
		/* Conntrack has to see the ACK too, or it would not take the next SYN for a new connection. */
		stream_end_leases(peer);
		stream->flags |= STREAM_FIN;
		if (peer->flags & STREAM_FIN) {
			stream->flags |= STREAM_CLOSED;
			peer->flags |= STREAM_CLOSED;
		}
	}
	return false;
}
