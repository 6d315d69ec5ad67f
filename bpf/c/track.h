/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What a packet does to its connection, and which role conntrack would give it. OVS's conntrack checks no windows. */
#pragma once

#include "connections.h"

/* The first four are what a hint can say. */
enum role {
	ROLE_ORIGINAL,
	ROLE_REPLY,
	/* An ICMP error about a connection. */
	ROLE_RELATED,
	ROLE_INVALID,
	/* The packet is not of this connection. Conntrack may have one with the same addresses and ports. */
	ROLE_UNKNOWN,
};

/* How far a segment's numbers may be from those that were last seen. */
#define SEQUENCE_WINDOW (1U << 22)

/* Conntrack gives a UDP connection its long timeout after this time. One that sends again after the second is handed over. */
#define UDP_YOUTH COARSE_SECONDS(2)
#define HAND_OVER_AGE COARSE_SECONDS(1)

INLINE bool is_near(__u32 a, __u32 b)
{
	return a - b + SEQUENCE_WINDOW < 2 * SEQUENCE_WINDOW;
}

INLINE __u8 control_flags(const struct packet *packet)
{
	return packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK);
}

/* Takes in the numbers of a segment with an ACK, and says whether they fit. Someone who has to guess them moves nothing. */
INLINE bool take_numbers(struct connection *c, __u64 end, const struct packet *packet, struct status *status, const __u32 fin)
{
	__u32 sequence = bpf_ntohl(packet->stamp), ack = bpf_ntohl(packet->ack), sent = sequence + packet->payload + fin;

	if (!(is_near(sequence, c->sent[end]) || is_near(sequence, c->acknowledged[end ^ 1])) ||
	    !(is_near(ack, c->acknowledged[end]) || is_near(ack, c->sent[end ^ 1])))
		return false;
	if (is_before(c->sent[end], sent))
		c->sent[end] = sent;
	if (is_before(c->acknowledged[end], ack))
		c->acknowledged[end] = ack;
	status->flags = packet->window ? status->flags & ~STATUS_WINDOW_CLOSED : status->flags | STATUS_WINDOW_CLOSED;
	return true;
}

/* A packet either counts, passes without changing anything, or has one of the last two roles. */
enum effect { COUNTS, IGNORED, REFUSED = ROLE_INVALID, FOREIGN = ROLE_UNKNOWN };

/* Until the responder has answered, its acknowledgement holds the lowest that would answer the SYN. */
INLINE void take_syn(struct connection *c, const struct packet *packet)
{
	c->acknowledged[RESPONDER] = bpf_ntohl(packet->stamp) + 1;
	c->sent[OPENER] = c->acknowledged[RESPONDER] + packet->payload;
}

INLINE bool answers_syn(const struct connection *c, const struct packet *packet)
{
	return bpf_ntohl(packet->ack) - c->acknowledged[RESPONDER] <= c->sent[OPENER] - c->acknowledged[RESPONDER];
}

INLINE enum effect follow_syn(struct connection *c, __u64 end, const struct packet *packet, struct status *status)
{
	if (!is_open(*status)) {
		/* What a router has picked up could not follow a new handshake before the agent has set it right. */
		if (!(status->flags & STATUS_PICKED_UP) || end != OPENER)
			return FOREIGN;
		status->state = STATE_SYN_SENT;
		status->flags &= STATUS_TRACKED | STATUS_DUE;
	}
	if (status->state != STATE_SYN_SENT && end == RESPONDER)
		return REFUSED;
	if (status->state == STATE_SYN_SENT && end == OPENER)
		take_syn(c, packet);
	else
		status->flags |= STATUS_SYN_AGAIN;
	return COUNTS;
}

INLINE enum effect follow_syn_ack(struct connection *c, __u64 end, const struct packet *packet, struct status *status)
{
	bool again = status->flags & STATUS_SYN_AGAIN, handshake = status->state == STATE_SYN_SENT || status->state == STATE_SYN_RECEIVED;

	if (end == OPENER && !(again && handshake))
		return REFUSED;
	if (handshake ? end == RESPONDER && !again && !answers_syn(c, packet) : !again || !is_open(*status))
		return IGNORED;
	c->acknowledged[end ^ 1] = c->sent[end] = bpf_ntohl(packet->stamp) + 1;
	c->acknowledged[end] = c->sent[end ^ 1] = bpf_ntohl(packet->ack);
	if (handshake) {
		status->state = STATE_SYN_RECEIVED;
	} else {
		/* Both ends have forgotten the connection, and have begun another. */
		status->state = STATE_ESTABLISHED;
		status->flags &= STATUS_TRACKED | STATUS_DUE;
	}
	return COUNTS;
}

/* An RST ends a connection only if its receiver would believe it. One that is merely near provokes a challenge. */
INLINE enum effect follow_reset(struct connection *c, __u64 end, const struct packet *packet, struct status *status)
{
	__u32 sequence = bpf_ntohl(packet->stamp);

	if (!is_open(*status))
		return IGNORED;
	if (status->state == STATE_SYN_SENT) {
		if (end == RESPONDER && !(packet->tcp_flags & TCP_ACK && answers_syn(c, packet)))
			return IGNORED;
	} else if (sequence != c->acknowledged[end ^ 1] && sequence != c->sent[end]) {
		return sequence && is_before(sequence, c->acknowledged[end ^ 1]) ? REFUSED : IGNORED;
	}
	status->state = STATE_RESET;
	return COUNTS;
}

INLINE enum effect follow_ack(struct connection *c, __u64 end, const struct packet *packet, struct status *status)
{
	__u32 fin = packet->tcp_flags & TCP_FIN;

	/* A stray SYN has opened a connection that conntrack has, or the responder still has an old one. */
	if (status->state == STATE_SYN_SENT)
		return end == RESPONDER && !fin ? IGNORED : FOREIGN;
	if (!take_numbers(c, end, packet, status, fin))
		return IGNORED;
	if (status->state == STATE_SYN_RECEIVED && (end == OPENER || status->flags & STATUS_SYN_AGAIN)) {
		status->state = STATE_ESTABLISHED;
		status->flags &= ~STATUS_SYN_AGAIN;
	}
	if (fin && is_open(*status)) {
		status->flags |= STATUS_FIN << end;
		status->state = status->flags & STATUS_FIN << (end ^ 1) ? STATE_CLOSED : STATE_HALF_CLOSED;
	}
	return COUNTS;
}

INLINE enum effect follow_tcp(struct connection *c, __u64 end, const struct packet *packet, struct status *status)
{
	if (LIKELY((control_flags(packet) & ~TCP_FIN) == TCP_ACK))
		return follow_ack(c, end, packet, status);
	switch (control_flags(packet)) {
	case TCP_SYN:
		return follow_syn(c, end, packet, status);
	case TCP_SYN | TCP_ACK:
		return packet->tcp_flags & TCP_URG ? REFUSED : follow_syn_ack(c, end, packet, status);
	case TCP_RST:
	case TCP_RST | TCP_ACK:
		return packet->tcp_flags & TCP_URG ? REFUSED : follow_reset(c, end, packet, status);
	default:
		return REFUSED;
	}
}

INLINE enum effect follow_udp(const struct connection *c, __u64 end, struct status *status, __u32 now)
{
	if (status->state == STATE_UDP_REPLIED && is_before(c->opened_at + UDP_YOUTH, now))
		status->state = STATE_UDP_STREAM;
	if (status->state == STATE_UDP_UNREPLIED && end == RESPONDER)
		status->state = STATE_UDP_REPLIED;
	if (!(status->flags & STATUS_HANDED_OVER) && is_before(c->opened_at + HAND_OVER_AGE, now))
		status->flags |= STATUS_DUE;
	return COUNTS;
}

/*
 * Where a connection was found: its way, and the end that has sent the packet. The packet may also be leaving the hooks,
 * and then needs conntrack, or be entering the router that the entry is for.
 */
enum { AT_WAY = 7, AT_RESPONDER = 8, AT_LEAVING = 16, AT_ENTERING = 32 };

INLINE __u32 position_of(const struct match *match)
{
	return match->way | match->end * AT_RESPONDER;
}

/* The other end, or the agent, has changed the status at the same moment. */
#define TRY_AGAIN (ROLE_UNKNOWN + 1)

/* Does the bookkeeping for a connection whose state or flags have changed. */
__noinline int note_change(__u64 hash, __u32 zone, __u64 old_word, __u64 new_word)
{
	struct status old = status_in(old_word), new = status_in(new_word);

	if (is_untracked(old) && !is_untracked(new))
		count_untracked(zone, -1);
	if (new.flags & ~old.flags & STATUS_DUE)
		mark_due(hash, zone);
	return 0;
}

/* Conntrack must not see such a segment. An entry that was handed over knows no sequence numbers, and would believe it. */
INLINE bool is_stray(enum effect effect, const struct packet *packet)
{
	return effect != COUNTS && packet->tcp_flags & (TCP_FIN | TCP_RST);
}

/* Applies a packet to a connection that had the status old. Of the position, only the last two bits count. */
INLINE int follow_once(struct connection *c, struct status *at, struct status old, __u64 end, const struct packet *packet,
		       __u64 hash, __u16 zone, __u32 position, __u32 now)
{
	struct status new = old;
	enum effect effect = packet->key.tuple.protocol == IPPROTO_TCP ? follow_tcp(c, end, packet, &new) : follow_udp(c, end, &new, now);

	if ((effect == FOREIGN && !is_untracked(old)) ||
	    (position & AT_LEAVING && old.flags & STATUS_HANDED_OVER && !is_stray(effect, packet)))
		return status_swap(at, old, (struct status){}) ? ROLE_UNKNOWN : TRY_AGAIN;
	if (effect > IGNORED)
		return effect;
	if (effect == COUNTS)
		new.seen = now;
	if (position & AT_ENTERING && !(old.flags & STATUS_PICKED_UP))
		new.flags |= STATUS_PICKED_UP | STATUS_DUE;
	if (LIKELY(new.seen == old.seen && new.state == old.state && new.flags == old.flags))
		return end;

	if (old.flags & STATUS_TRACKED && new.state != old.state)
		new.flags |= STATUS_DUE;
	if (!status_swap(at, old, new))
		return TRY_AGAIN;
	if (!is_open(new) || new.flags != old.flags)
		note_change(hash, zone, word_of(old), word_of(new));
	return end;
}

__noinline int try_to_follow(const struct packet *packet, __u64 hash, __u32 position, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);
	__u64 way = position & AT_WAY, end = position / AT_RESPONDER & 1;
	struct status old;

	OPAQUE(way);
	if (!packet || !bucket || way >= BUCKET_WAYS)
		return ROLE_UNKNOWN;
	old = status_at(&bucket->status[way]);
	if (old.tag != tag_of(hash) || old.state == STATE_CLAIMED)
		return ROLE_UNKNOWN;
	/* Once it has closed, the entry may go to another connection at any moment. */
	return follow_once(&bucket->connection[way], &bucket->status[way], old, end, packet, hash,
			   READ_ONCE(bucket->connection[way].key.zone), position, now);
}

/*
 * Applies a packet to its connection, and returns its role. If conntrack has to see the packet, it has to see those that
 * follow too: the table then forgets the connection, unless that is open and conntrack lacks it.
 */
INLINE enum role connection_follow(const struct packet *packet, __u64 hash, __u32 position, __u32 now)
{
	for (int tries = 0; tries < 4; tries++) {
		int role = try_to_follow(packet, hash, position, now);

		if (role != TRY_AGAIN)
			return role;
	}
	return position & AT_RESPONDER ? ROLE_REPLY : ROLE_ORIGINAL;
}
