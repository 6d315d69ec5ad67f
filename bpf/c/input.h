/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The decision that every input hook makes: forward by a lease, or leave the packet to the slow path. */
#pragma once

#include "follow.h"
#include "killswitch.h"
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
};

/* Says whether a TCP control segment may go by its flow's lease all the same. */
INLINE bool control_may_hit(const struct flow *flow, const struct packet *packet)
{
	return flow && (packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST)) == TCP_RST &&
	       reset_outruns_conntrack(flow->stream, PORTS(&packet->key.tuple), bpf_ntohl(packet->stamp));
}

/* Returns HIT, and the plan, if the packet may be forwarded now. Sets flow to its entry, or NULL. */
INLINE enum outcome look_up(const struct node *node, const struct packet *packet, struct flow **flow,
			    struct plan *plan)
{
	__u64 now = bpf_jiffies64(), hash = flow_hash(node, &packet->key);

	*flow = flow_find(hash, &packet->key);
	if (UNLIKELY(is_tcp_control(packet)) && !control_may_hit(*flow, packet))
		return MISS_tcp_control;
	if (!*flow || !flow_leased(*flow, hash, &packet->key, now, plan))
		return MISS_unconfirmed;
	if (packet->wire_size > plan->mtu || (plan->tunnelled && packet->length > 0xffff - vxlan_overhead(true)))
		return MISS_oversize;
	if (plan->hops && packet->ttl <= plan->hops)
		return MISS_ttl;
	return now + (*flow)->renewal_margin < plan->expires ? HIT : MISS_renewal;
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
	flow->packets++;
	flow->bytes += bytes;
	if (packet->key.tuple.protocol == IPPROTO_TCP)
		stream_hit(flow->stream, packet);
}

/* The lease runs on, and has time for a few more tries if the packet that is to renew it is lost. */
INLINE void put_off_renewal(const struct node *node, __u64 hash, const struct flow_key *key, __u64 now)
{
	struct flow *flow = flow_find(hash, key);
	__u64 next_try = now + node->lease_jiffies / 16 + 1, expires;

	if (!flow)
		return;
	expires = flow->plan.expires;
	flow->renewal_margin = expires > next_try ? expires - next_try : 0;
}

/* Does what a packet that takes the slow path calls for, and counts it. Returns whether the packet was noted. */
INLINE bool miss(const struct node *node, struct packet *packet, enum outcome outcome)
{
	enum errand errand = ERRAND_TALLY;
	enum outcome obstacle;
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
		put_off_renewal(node, hash, &packet->key, now);
		errand = ERRAND_NOTE;
		break;
	case MISS_unconfirmed:
		if (worth_noting(node, &packet->key, hash, now))
			errand = ERRAND_NOTE;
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
		errand = ERRAND_LEARN;
		break;
	default:
		break;
	}

	obstacle = predict(node, packet, errand);
	count(obstacle && errand == ERRAND_NOTE ? obstacle : outcome);
	if (errand == ERRAND_NOTE && !obstacle)
		return true;
	return outcome != MISS_deferred && follow_entering(node, packet);
}
