/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Opening through SNAT and port forwarding, at the input hooks. A SYN is admitted by the ports on its path, but then
 * takes the slow path, where the router chooses its translation and binds the connection to it (natbind.h). The segments
 * that follow are forwarded.
 */
#pragma once

#include "input.h"

#define ADMITTED_SYNS 8192

/* The keyed hashes of the SYNs that are on their way to be bound. One that is overwritten leaves its connection slow. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, ADMITTED_SYNS);
	__type(key, __u32);
	__type(value, __u64);
} admitted_syns SEC(".maps");

INLINE __u64 *admitted_syn(__u64 hash)
{
	return bpf_map_lookup_elem(&admitted_syns, &(__u32){ hash % ADMITTED_SYNS });
}

/* Starts the look-up of where a router has last sent a SYN for a packet's destination. No packet has such a source. */
INLINE void forget_source(struct translation *translation)
{
	IP(translation->key.ends.source) = 0;
	translation->key.ends.source_port = 0;
}

/*
 * One outside address may reach many inside through the router's own. Replaces the plan in work with that of the path to
 * destination, and says whether that serves the packet.
 */
INLINE bool take_inward_path(struct work *work, __be32 destination)
{
	struct flow_key *key = &work->other.key;
	__u64 now = bpf_jiffies64(), hash;
	const struct plan *plan;
	const struct flow *path;

	*key = work->packet.key;
	make_routed(key);
	PORTS(&key->tuple) = destination;
	hash = flow_hash(this_node(), key);
	path = flow_find(hash, key);
	plan = path ? leased_plan(work, path, hash, key, now) : NULL;
	if (!plan || plan_fits(plan, &work->packet, is_tunnel(&key->input) ? ON_UPLINK : ON_PORT))
		return false;
	leave_to_admit(work, path, plan, now);
	return true;
}

/* Finds the ends that the packet in work is to have. Those of a SYN are a guess, which only the output's rules need. */
INLINE bool find_ends(struct work *work, bool outward, bool syn)
{
	struct translation *wanted = &work->translation;
	const struct tuple *in = &work->packet.key.tuple;
	const struct translation *last;

	translation_for(wanted, &work->plan.rewrite.router, in);
	if (!syn)
		return translation_find(wanted, work->time);
	wanted->ends = wanted->key.ends;
	if (outward)
		return true;
	forget_source(wanted);
	last = translation_of(&wanted->key);
	if (!last)
		return false;
	IP(wanted->ends.destination) = IP(last->ends.destination);
	wanted->ends.destination_port = last->ends.destination_port;
	return true;
}

INLINE bool is_outward(const struct work *work)
{
	return IP(work->plan.rewrite.ends.source) != IP(work->packet.key.tuple.source);
}

/* Gives the plan in work the ends of its packet's connection, and makes the packet that the router would send on. */
INLINE bool translate_packet(struct work *work, bool outward, bool syn)
{
	const struct ends *ends = &work->translation.ends;

	if (!find_ends(work, outward, syn) ||
	    (IP(ends->destination) != IP(work->plan.rewrite.ends.destination) && !take_inward_path(work, IP(ends->destination))))
		return false;
	work->plan.rewrite.ends = *ends;
	route_packet(&work->other, &work->packet, &work->plan);
	PORTS(&work->other.key.tuple) = PORTS(ends);
	return !is_for_a_service_port(&work->other.key.tuple);
}

INLINE bool has_room(__u64 hash, __u32 zone, __u32 now)
{
	const struct zone_state *state = zone_at(zone);
	const struct bucket *bucket = bucket_of(hash);
	__u64 way;

	if (!state || READ_ONCE(state->untracked) >= READ_ONCE(opening_value.quota))
		return false;
	way = connection_vacancy(hash, now);
	OPAQUE(way);
	return bucket && way < BUCKET_WAYS && may_replace(status_at(&bucket->status[way]), now);
}

/* Has the router bind the SYN in work, unless its conntrack may be waiting for the answer to an earlier one. */
INLINE void admit_syn(struct work *work, __u32 zone, __u32 *begun)
{
	__u64 entering = connection_hash(zone, &work->packet.key.tuple), hash = syn_hash(entering, &work->packet);
	__u64 *admitted = admitted_syn(hash);

	if (admitted && !was_heard(hash, work->time) && !was_heard(entering, work->time) && ends_admit(work, true, begun))
		*admitted = hash;
}

/* Says whether a connection, which the end inside has been found in, is bound to the address and port outside. */
INLINE bool is_bound_to(const struct connection *connection, struct status status, __u64 inside, __be32 address, __u16 port)
{
	return (status.flags & STATUS_TRACKED) == STATUS_BOUND && connection->floating_ip[inside & 1] == address &&
	       connection->outside_port == port;
}

/* Is admit for a path through SNAT or port forwarding, with the result of ports_admit. It leaves every SYN to the router. */
__noinline __u32 admit_translated(void)
{
	struct work *work = my_work();
	const struct packet *in, *inner;
	struct connection *connection;
	const struct ends *ends;
	struct match match = {};
	bool outward, syn;
	__u32 zone, begun = 0;
	__u64 hash;

	if (!work || work->packet.key.tuple.protocol != IPPROTO_TCP)
		return 0;
	in = &work->packet;
	ends = &work->translation.ends;
	outward = is_outward(work);
	syn = control_flags(in) == TCP_SYN;
	if (!translate_packet(work, outward, syn))
		return 0;
	inner = outward ? in : &work->other;
	zone = FIRST_ROUTER_ZONE + work->plan.rewrite.router.slot;
	hash = connection_hash(zone, &inner->key.tuple);
	connection = connection_find(hash, zone, &inner->key.tuple, work->time, &match);
	if (syn) {
		if (!connection && !work->renewal_due && may_open(inner, hash, zone, work->time, false) && has_room(hash, zone, work->time) &&
		    filters_admit(&work->plan, &in->key.tuple, &work->other.key.tuple))
			admit_syn(work, zone, &begun);
		return begun;
	}
	if (!connection || !is_bound_to(connection, match.status, match.end ^ !outward, IP(outward ? ends->source : in->key.tuple.destination),
					outward ? ends->source_port : in->key.tuple.destination_port))
		return 0;
	if (!ends_admit(work, false, &begun) || connection_follow(inner, hash, position_of(&match), work->time) > ROLE_REPLY)
		return 0;
	count_on(connection, match.end & 1, in);
	return CHECK_PATH;
}
