/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The decision that every input hook makes: forward by a lease, or leave the packet to the slow path. */
#pragma once

#include "killswitch.h"
#include "pace.h"
#include "predict.h"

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

/* Returns HIT, and the plan, if the packet may be forwarded now. Sets flow to its entry, or NULL. Changes nothing. */
INLINE enum outcome look_up(const struct node *node, const struct packet *packet, struct flow **flow,
			    struct plan *plan)
{
	__u64 now = bpf_jiffies64(), hash = flow_hash(node, &packet->key);

	*flow = flow_find(hash, &packet->key);
	if (is_tcp_control(packet))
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
	if (outcome == MISS_switched_off) {
		count(outcome);
		return false;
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
		/* After a SYN conntrack has to see the rest of the handshake; after an RST, any sign of life. */
		if (packet->tcp_flags & (TCP_SYN | TCP_RST) && flow_end(hash, &packet->key) && packet->tcp_flags & TCP_RST) {
			reset_announce(hash);
			errand = ERRAND_RECORD_RESET;
		}
		break;
	case MISS_not_ip:
	case MISS_protocol:
	case MISS_multicast:
		errand = ERRAND_LEARN;
		break;
	default:
		break;
	}

	if (packet->key.tuple.protocol == IPPROTO_TCP && !(packet->tcp_flags & TCP_RST))
		reset_withdraw(hash, &packet->key);
	obstacle = predict(node, packet, errand);
	count(obstacle && errand == ERRAND_NOTE ? obstacle : outcome);
	return errand == ERRAND_NOTE && !obstacle;
}
