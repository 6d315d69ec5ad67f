/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The decision that every input hook makes: forward by a lease, or leave the packet to the slow path. */
#pragma once

#include "follow.h"
#include "killswitch.h"
#include "open.h"
#include "pace.h"

/*
 * An entry point calls its steps one after the other, as global functions: each is then verified once, and has the
 * stack to itself. A step returns the outcome of a miss, or one of these.
 */
enum step {
	STEP_REDIRECTED = HIT,
	/* The packet is to be dropped: it is over a limit, or the kernel has failed to rewrite it. */
	STEP_BROKEN = OUTCOMES,
	/* The packet is for a more general step. */
	STEP_UNUSUAL,
	STEP_NOT_TUNNELLED,
	/* It is not for this hook to count. */
	STEP_PASSED,
	/* It has a path, and admit has to say whether it may take it. */
	STEP_ADMIT,
	/* Its flow is in the map "deferrals". The slot that is there is added. */
	STEP_DEFERRED = SLOTS,
};

/* Says whether a TCP control segment may go by its flow's lease all the same. */
INLINE bool control_may_hit(const struct flow *flow, const struct packet *packet)
{
	return (packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST)) == TCP_RST &&
	       reset_outruns_conntrack(flow->stream, PORTS(&packet->key.tuple), bpf_ntohl(packet->stamp));
}

/* The devices that a driver can hand a frame to. A redirect to any other would lose it. */
struct {
	__uint(type, BPF_MAP_TYPE_DEVMAP_HASH);
	__uint(max_entries, 4096);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u32));
} taps SEC(".maps");

/* Where a packet is. One from a tunnel may meet the last three, one after the other. */
enum hook { ON_PORT, IN_DRIVER, ON_UPLINK, ON_TUNNEL };

/* Without the kernel's help, TCP would lose segments. */
INLINE bool can_decapsulate_segments(const struct packet *packet)
{
	return this_node()->decapsulates_segmented && packet->key.tuple.protocol == IPPROTO_TCP &&
	       encapsulation_of(&packet->key.input) != ENCAP_GRE;
}

/*
 * A flow's or a connection's in_stack says that an earlier packet is still on its way from the uplink to the tunnel
 * device. Says whether this one may go on from where it is, without overtaking that.
 */
INLINE bool is_next(bool *in_stack, const struct packet *packet, const enum hook hook)
{
	if (hook == ON_TUNNEL && *in_stack)
		*in_stack = false;
	if (hook == ON_UPLINK && ((packet->segmented && !can_decapsulate_segments(packet)) || !ecn_survives(packet)))
		*in_stack = true;
	return hook == ON_PORT || hook == ON_TUNNEL || !*in_stack;
}

/* Returns step, and has later packets wait if it sends this one to the tunnel device. */
INLINE int keep_order(bool *in_stack, int step, const enum hook hook)
{
	if ((hook == IN_DRIVER || hook == ON_UPLINK) && step && step < OUTCOMES)
		*in_stack = true;
	return step;
}

INLINE enum outcome lacks_lease(const struct packet *packet)
{
	return is_tcp_control(packet) ? MISS_tcp_control : MISS_unconfirmed;
}

INLINE int plan_fits(const struct plan *plan, const struct packet *packet, const enum hook hook)
{
	if (packet->wire_size > plan->mtu || (plan->encapsulation && packet->length > 0xffff - tunnel_overhead(ENCAP_VXLAN, true)))
		return MISS_oversize;
	/* The kernel would copy one checksum into every segment. It also has to prepare each tunnel's segmentation itself. */
	if (packet->segmented && (hook == ON_UPLINK ? plan->encapsulation : plan->tunnel_checksum))
		return MISS_tunnel_header;
	/* Outer headers can only be overwritten by others of their size. */
	if (hook == ON_UPLINK && plan->encapsulation && (plan->encapsulation == ENCAP_GRE) != (encapsulation_of(&packet->key.input) == ENCAP_GRE))
		return STEP_PASSED;
	if (plan->hops && packet->ttl <= plan->hops)
		return MISS_ttl;
	return hook == IN_DRIVER && !bpf_map_lookup_elem(&taps, &plan->ifindex) ? STEP_PASSED : HIT;
}

INLINE bool renewal_is_due(const struct flow *lease, const struct plan *plan, __u64 now)
{
	return now + lease->renewal_margin >= plan->expires || ovs_needs_a_packet(&lease->last_renewal);
}

/* Returns HIT if a flow's lease serves the packet now. plan is NULL if the lease does not hold. */
INLINE int flow_serves(const struct flow *flow, const struct plan *plan, const struct packet *packet, __u64 now, const enum hook hook)
{
	if (!plan)
		return lacks_lease(packet);
	if (UNLIKELY(is_tcp_control(packet)) && !control_may_hit(flow, packet))
		return MISS_tcp_control;
	return plan_fits(plan, packet, hook) ?: renewal_is_due(flow, plan, now) ? MISS_renewal : HIT;
}

INLINE void count_on_lease(struct flow *lease, const struct packet *packet)
{
	lease->packets++;
	lease->bytes += ETH_HLEN + packet->length;
}

INLINE int take_flow(struct flow *flow, const struct plan *plan, const struct packet *packet, __u64 now, const enum hook hook)
{
	int step = flow_serves(flow, plan, packet, now, hook);

	if (step)
		return step;
	count_on_lease(flow, packet);
	if (packet->key.tuple.protocol == IPPROTO_TCP)
		stream_hit(flow->stream, packet);
	return HIT;
}

/* The same for a path, on which the packet has its permission still to get. */
INLINE int path_serves(const struct flow *path, struct plan *plan, const struct packet *packet, __u64 now, const enum hook hook)
{
	int step = plan ? plan_fits(plan, packet, hook) : (int)lacks_lease(packet);

	if (step)
		return step;
	/* The plan has the ends of another packet. */
	if (plan->rewrites && plan->hops)
		PORTS(&plan->rewrite.ends) = PORTS(&packet->key.tuple);
	else if (plan->rewrites)
		ends_of(&plan->rewrite.ends, &packet->key.tuple);
	/* A control segment renews nothing. */
	if (UNLIKELY(renewal_is_due(path, plan, now)) && !is_tcp_control(packet) && !(plan->checks & CHECK_ROUTER))
		return MISS_renewal;
	return HIT;
}

INLINE int leave_to_admit(struct work *work, const struct flow *path, const struct plan *plan, __u64 now)
{
	work->plan = *plan;
	work->zones = path->zones;
	work->renewal_due = plan->checks & CHECK_ROUTER && renewal_is_due(path, plan, now);
	return STEP_ADMIT;
}

/* Is for a packet that has found no connection, or whose path is routed. */
INLINE int take_path(struct flow *path, struct plan *plan, const struct packet *packet, struct work *work, __u64 now, const enum hook hook)
{
	int step = path_serves(path, plan, packet, now, hook);

	if (step)
		return step;
	if (is_for_a_service_port(&packet->key.tuple))
		return lacks_lease(packet);
	if (plan->checks == CHECK_PATH) {
		count_on_lease(path, packet);
		return HIT;
	}
	if (plan->checks & CHECK_CONNECTION && !plan->hops && packet->key.tuple.protocol == IPPROTO_TCP && control_flags(packet) != TCP_SYN)
		return lacks_lease(packet);
	return leave_to_admit(work, path, plan, now);
}

/* Is for a packet on a switched path, of the connection that it has found under hash. */
INLINE int take_connection(const struct flow *path, struct plan *plan, struct connection *connection, __u64 hash,
			   const struct match *match, const struct packet *packet, struct work *work, __u64 now, const enum hook hook)
{
	int step = path_serves(path, plan, packet, now, hook), role;
	__u64 end = match->end & 1;

	if (step)
		return step;
	if (!is_vouched_for(connection, end, plan, BOTH_ENDS) || control_flags(packet) == TCP_SYN)
		return leave_to_admit(work, path, plan, now);
	role = follow_once(connection, &match->bucket->status[match->way], match->status, end, packet, hash, path->zones.input, 0, work->time);
	if (UNLIKELY(role > ROLE_REPLY))
		return role == TRY_AGAIN ? leave_to_admit(work, path, plan, now) : (int)lacks_lease(packet);
	count_on(connection, end, packet);
	return HIT;
}

INLINE struct flow *if_running(struct flow *lease, __u64 now)
{
	return lease && now < lease->plan.expires ? lease : NULL;
}

/*
 * Returns HIT, and sets plan, if a lease serves the packet now. A connection in the table goes by its switched path, and
 * one that conntrack has by its flow's own lease. Each way is written out to its end, since the compiler pays dearly for
 * values that two ways share.
 */
INLINE int look_up(const struct node *node, const struct packet *packet, struct work *work, struct plan **plan, const enum hook hook)
{
	const struct flow_key *key = &packet->key;
	__u64 now = bpf_jiffies64(), hash = path_hash(node, key);
	bool opening = is_opening(time_in(work, now)) && has_ports(&key->tuple);
	struct flow *path = opening ? if_running(path_find(hash, key), now) : NULL;

	if (path && path->plan.checks & CHECK_CONNECTION) {
		__u64 of_connection = connection_hash(path->zones.input, &key->tuple);
		struct match match;
		struct connection *connection = connection_find(of_connection, path->zones.input, &key->tuple, work->time, &match);

		if (connection) {
			bool *in_stack = &match.bucket->in_stack[match.way];

			if (!is_next(in_stack, packet, hook))
				return STEP_PASSED;
			*plan = leased_plan(work, path, hash, key, now);
			return keep_order(in_stack, take_connection(path, *plan, connection, of_connection, &match, packet, work, now, hook), hook);
		}
	}
	if (!path || path->plan.checks & CHECK_CONNECTION) {
		__u64 of_flow = flow_hash_from(hash, key);
		struct flow *flow = flow_find(of_flow, key);

		if (if_running(flow, now)) {
			if (!is_next(&flow->in_stack, packet, hook))
				return STEP_PASSED;
			*plan = leased_plan(work, flow, of_flow, key, now);
			return keep_order(&flow->in_stack, take_flow(flow, *plan, packet, now, hook), hook);
		}
		if (!path && opening && is_granted(&opening_value.routed_until, work->time))
			path = if_running(routed_path_find(node, key, &hash), now);
		if (flow && !path && hook != ON_PORT)
			flow->in_stack = hook != ON_TUNNEL;
		if (!path) {
			__u64 slot = hook == IN_DRIVER ? SLOTS : deferred_slot(of_flow, now);

			return slot < SLOTS && !is_tcp_control(packet) ? STEP_DEFERRED + slot : lacks_lease(packet);
		}
	}
	if (!is_next(&path->in_stack, packet, hook))
		return STEP_PASSED;
	*plan = leased_plan(work, path, hash, key, now);
	return keep_order(&path->in_stack, take_path(path, *plan, packet, work, now, hook), hook);
}

INLINE void count_hit(const struct plan *plan, const struct packet *packet)
{
	struct counters *counted = my_counters();

	if (counted) {
		counted->hits++;
		counted->bytes += ETH_HLEN + packet->length;
	}
	if (!is_tunnel(&packet->key.input))
		tally(&tallies, &plan->input.slot, true);
	if (plan->hops)
		tally(&router_tallies, &plan->rewrite.router.slot, true);
}

/* Returns the lease of either kind of path that a packet may have. */
INLINE struct flow *any_path_of(const struct node *node, const struct flow_key *key, __u64 *hash)
{
	return path_find(*hash = path_hash(node, key), key) ?: routed_path_find(node, key, hash);
}

/* The lease runs on, and has time for a few more tries if the packet that is to renew it is lost. */
INLINE void put_off_renewal(const struct node *node, struct flow *flow, __u64 now)
{
	__u64 next_try = now + node->lease_jiffies / 16 + 1, expires;

	if (!flow)
		return;
	flow->last_renewal = overload_period();
	expires = flow->plan.expires;
	/* A renewal that came early must not put off the next one. */
	if (now + flow->renewal_margin >= expires)
		flow->renewal_margin = expires > next_try ? expires - next_try : 0;
}

/* Does what a packet that takes the slow path calls for, and counts it. Returns whether the packet was noted. */
INLINE bool miss(const struct node *node, struct packet *packet, enum outcome outcome)
{
	enum miss_action action = ACTION_TALLY;
	enum outcome reason;
	__u64 now, hash;

	/* Hides the value from the compiler, which would otherwise prepare this switch at every check of a hit. */
	OPAQUE(outcome);
	if (!switched_on()) {
		count(MISS_switched_off);
		return follow_entering(node, packet);
	}
	now = bpf_jiffies64();
	hash = flow_hash(node, &packet->key);
	switch (outcome) {
	case MISS_renewal:
		put_off_renewal(node, flow_find(hash, &packet->key), now);
		if (has_ports(&packet->key.tuple))
			put_off_renewal(node, any_path_of(node, &packet->key, &hash), now);
		action = ACTION_NOTE;
		break;
	case MISS_unconfirmed:
		if (worth_noting(node, &packet->key, hash, now))
			action = ACTION_NOTE;
		else
			outcome = MISS_deferred;
		break;
	case MISS_tcp_control:
		if (packet->tcp_flags & TCP_SYN)
			expect_more(hash, now);
		/* Conntrack has to see the rest of a handshake, and any sign of life after a FIN or an RST. */
		if (packet->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST))
			flow_end(hash, &packet->key);
		break;
	case MISS_not_ip:
	case MISS_protocol:
	case MISS_multicast:
		action = ACTION_LEARN;
		break;
	default:
		break;
	}

	reason = predict(node, packet, action);
	count(reason && action == ACTION_NOTE ? reason : outcome);
	if (action == ACTION_NOTE && !reason)
		return true;
	return outcome != MISS_deferred && follow_entering(node, packet);
}
