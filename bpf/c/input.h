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
	STEP_BROKEN = OUTCOMES,
	/* The packet is for a more general step. */
	STEP_UNUSUAL,
	STEP_NOT_VXLAN,
	/* It is not for this hook to count. */
	STEP_PASSED,
	/* It has a path, and admit has to say whether it may take it. */
	STEP_ADMIT,
};

/* Says whether a TCP control segment may go by its flow's lease all the same. */
INLINE bool control_may_hit(const struct flow *flow, const struct packet *packet)
{
	return (packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST)) == TCP_RST &&
	       reset_outruns_conntrack(flow->stream, PORTS(&packet->key.tuple), bpf_ntohl(packet->stamp));
}

/* The lease that a packet has found, and on a path the connection that it belongs to. */
struct found {
	struct flow *lease;
	struct connection *connection;
	struct match match;
	__u64 hash;
	__u32 time;
};

/* Whether an earlier packet is still on its way from the uplink to the tunnel device. */
INLINE bool *in_stack(const struct found *found)
{
	if (found->connection)
		return &found->match.bucket->in_stack[found->match.way & AT_WAY];
	return found->lease ? &found->lease->in_stack : NULL;
}

/* Chooses between a packet's path and its flow's own lease, which it has if conntrack has its connection. */
INLINE void find_lease(const struct node *node, const struct flow_key *key, __u64 now, struct found *found, const bool paths)
{
	struct flow *path = NULL, *flow;
	__u64 hash;

	found->connection = NULL;
	found->hash = path_hash(node, key);
	if (paths)
		path = path_find(found->hash, key);
	if (path) {
		found->time = coarse_time();
		if (now >= path->plan.expires || !is_opening(found->time))
			path = NULL;
	}
	found->lease = path;
	if (path) {
		if (!(path->plan.checks & CHECK_CONNECTION))
			return;
		found->connection = connection_find(connection_hash(path->zone, &key->tuple), path->zone, &key->tuple, found->time, &found->match);
		if (found->connection)
			return;
	}
	hash = flow_hash(node, key);
	flow = flow_find(hash, key);
	if (!path || (flow && now < flow->plan.expires)) {
		found->lease = flow;
		found->hash = hash;
	}
}

/* Says whether a packet may take its path without more ado, and applies it to its connection if so. */
INLINE bool passes_at_once(const struct found *found, const struct packet *packet, const struct plan *plan)
{
	struct connection *connection = found->connection;
	struct status status = found->match.status;
	__u64 end = found->match.end & 1, way = found->match.way;

	if (!connection)
		return plan->checks == CHECK_PATH && !is_for_a_service_port(&packet->key.tuple);
	asm volatile("" : "+r"(way));
	if (way >= BUCKET_WAYS || !is_vouched_for(connection, end, plan) || !follow_steady(connection, end, packet, &status, found->time))
		return false;
	status.seen = found->time;
	/* If another core is quicker, its time will do. */
	if (word_of(status) != word_of(found->match.status))
		status_swap(&found->match.bucket->status[way], found->match.status, status);
	count_on(connection, end, packet);
	return true;
}

/* Returns HIT, and the plan, if a lease serves the packet now. On a path, the packet has its permission still to get. */
INLINE enum outcome look_up(const struct node *node, const struct packet *packet, struct found *found,
			    struct plan *plan, const bool paths)
{
	__u64 now = bpf_jiffies64();
	bool control = is_tcp_control(packet);

	find_lease(node, &packet->key, now, found, paths);
	if (!found->lease || !flow_leased(found->lease, found->hash, &packet->key, now, plan))
		return control ? MISS_tcp_control : MISS_unconfirmed;
	if (UNLIKELY(control) && !plan->checks && !control_may_hit(found->lease, packet))
		return MISS_tcp_control;
	if (packet->wire_size > plan->mtu || (plan->tunnelled && packet->length > 0xffff - vxlan_overhead(true)))
		return MISS_oversize;
	if (plan->hops && packet->ttl <= plan->hops)
		return MISS_ttl;
	if (plan->checks && plan->rewrites)
		ends_of(&plan->rewrite.ends, &packet->key.tuple);
	/* A control segment renews nothing. */
	return now + found->lease->renewal_margin < plan->expires || (control && plan->checks) ? HIT : MISS_renewal;
}

INLINE void count_hit(struct flow *flow, const struct plan *plan, const struct packet *packet)
{
	struct counters *counted = my_counters();
	__u32 bytes = ETH_HLEN + packet->length;

	if (counted) {
		counted->hits++;
		counted->bytes += bytes;
	}
	if (may_be_port(&packet->key.input))
		tally(&tallies, &plan->input.slot, true);
	if (plan->hops)
		tally(&router_tallies, &plan->rewrite.router.slot, true);
	if (!flow || plan->checks & CHECK_CONNECTION)
		return;
	flow->packets++;
	flow->bytes += bytes;
	if (!plan->checks && packet->key.tuple.protocol == IPPROTO_TCP)
		stream_hit(flow->stream, packet);
}

/* The lease runs on, and has time for a few more tries if the packet that is to renew it is lost. */
INLINE void put_off_renewal(const struct node *node, struct flow *flow, __u64 now)
{
	__u64 next_try = now + node->lease_jiffies / 16 + 1, expires;

	if (!flow)
		return;
	expires = flow->plan.expires;
	flow->renewal_margin = expires > next_try ? expires - next_try : 0;
}

/* Does what a packet that takes the slow path calls for, and counts it. Returns whether the packet was noted. */
INLINE bool miss(const struct node *node, struct packet *packet, enum outcome outcome)
{
	enum miss_action action = ACTION_TALLY;
	enum outcome reason;
	__u64 now, hash;

	/* Hides the value from the compiler, which would otherwise prepare this switch at every check of a hit. */
	asm volatile("" : "+r"(outcome));
	if (!switched_on()) {
		count(MISS_switched_off);
		return follow_entering(node, packet);
	}
	now = bpf_jiffies64();
	hash = flow_hash(node, &packet->key);
	switch (outcome) {
	case MISS_renewal:
		put_off_renewal(node, flow_find(hash, &packet->key), now);
		put_off_renewal(node, path_find(path_hash(node, &packet->key), &packet->key), now);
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
