/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Opening through SNAT and port forwarding, at the hooks in a router. The SYN crosses the router disguised as an ACK.
 * Conntrack chooses a translation for it as for any connection that it picks up, and keeps that for five minutes, in a
 * state that lets every later segment through. After a real SYN it would refuse the opener's ACK.
 *
 * The connection's entry in the router's zone is then bound to that translation. The agent gives conntrack its true
 * state when it has closed, or has lasted for a second. That also clears the SYN's false acknowledgement, by which
 * conntrack would refuse a genuine RST.
 */
#pragma once

#include "natopen.h"
#include "natwatch.h"

/* Says whether a packet that enters a router is a SYN to be bound. It says so only once. */
__noinline bool was_admitted(const struct packet *packet, __u32 zone, __u32 now)
{
	__u64 entering, hash, *admitted;

	if (!packet || control_flags(packet) != TCP_SYN)
		return false;
	entering = connection_hash(zone, &packet->key.tuple);
	hash = syn_hash(entering, packet);
	admitted = admitted_syn(hash);
	if (!admitted || *admitted != hash)
		return false;
	*admitted = 0;
	/* The agent may have begun to hand the router's connections over meanwhile. */
	return may_open(packet, entering, zone, now, false);
}

/* Makes the entry of the SYN in work, which is leaving its router with a translation, and says whether it could. */
__noinline bool bind_connection(void)
{
	struct work *work = my_work();
	struct connection *connection = NULL;
	const struct translation *translation;
	struct zone_state *state;
	struct status *at = NULL;
	struct ends outside;
	struct packet *inner;
	bool inward;
	__u32 zone;
	__u64 hash;

	if (!work)
		return false;
	translation = &work->entered.translation;
	inward = work->entered.from_gateway;
	inner = &work->other;
	*inner = work->packet;
	if (inward) {
		ends_reverse(&outside, &translation->key.ends);
	} else {
		outside = translation->ends;
		set_ends(&inner->key.tuple, &translation->key.ends);
	}
	/* The entry has no room for a second translation, which conntrack makes if two connections would end up alike. */
	if (inward && translation->ends.source_port != translation->key.ends.source_port)
		return false;
	zone = FIRST_ROUTER_ZONE + translation->key.router.slot;
	state = zone_at(zone);
	hash = connection_hash(zone, &inner->key.tuple);
	if (state)
		connection = connection_claim(hash, zone, &inner->key.tuple, work->time, &at);
	if (!count_opening(connection, true))
		return false;
	connection->floating_ip[inward ? RESPONDER : OPENER] = IP(outside.source);
	connection->outside_port = outside.source_port;
	take_syn(connection, inner);
	state->opened++;
	__sync_fetch_and_add(&state->untracked, 1);
	connection_publish(at, (struct status){
		.seen = work->time, .tag = tag_of(hash), .state = STATE_SYN_SENT, .flags = STATUS_BOUND | STATUS_DUE });
	mark_due(hash, zone);
	return true;
}

/* Writes down where a SYN from outside has gone, for the next that comes to the same address and port. */
INLINE void note_forwarding(struct translation *translation)
{
	forget_source(translation);
	translation_write(translation);
}

/* Says whether a TCP segment, as it is on the router's inner side, is of a bound connection. It may follow that too. */
__noinline bool is_bound(const struct packet *packet, __u32 zone, __u32 now, bool follow)
{
	struct match match;
	__u64 hash;

	if (!packet)
		return false;
	hash = connection_hash(zone, &packet->key.tuple);
	if (!connection_find(hash, zone, &packet->key.tuple, now, &match) || !(match.status.flags & STATUS_BOUND))
		return false;
	return !follow || connection_follow(packet, hash, position_of(&match) | AT_ENTERING, now) <= ROLE_REPLY;
}

/* Conntrack has seen no answer in a bound connection, so any RST would end its entry at once, a stray one too. */
INLINE bool resets_binding(struct work *work, __u32 zone)
{
	struct translation *entered = &work->entered.translation;

	if (!(work->packet.tcp_flags & TCP_RST))
		return false;
	if (work->entered.from_gateway) {
		if (!translation_find(entered, work->time))
			return false;
		set_ends(&work->packet.key.tuple, &entered->ends);
	}
	return is_bound(&work->packet, zone, work->time, false);
}
