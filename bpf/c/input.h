/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The decision that every input hook makes: forward by a lease, or leave the packet to the slow path. */
#pragma once

#include "killswitch.h"
#include "predict.h"

INLINE const struct node *this_node(void)
{
	return bpf_map_lookup_elem(&node, &(__u32){ 0 });
}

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
	return now < (*flow)->renew_at ? HIT : MISS_renewal;
}

INLINE void count_hit(struct flow *flow, const struct plan *plan, const struct packet *packet)
{
	struct counters *counted = my_counters();
	__u32 bytes = ETH_HLEN + packet->length;

	if (counted) {
		counted->hits++;
		counted->bytes += bytes;
	}
	tally(&tallies, &plan->input.slot, true);
	if (plan->hops)
		tally(&router_tallies, &plan->rewrite.router.slot, true);
	flow->packets++;
	flow->bytes += bytes;
}

/* Does what a packet that takes the slow path calls for, and counts it. */
INLINE void miss(const struct node *node, struct packet *packet, enum outcome outcome)
{
	enum errand errand = ERRAND_TALLY;
	enum outcome obstacle;
	struct flow *flow;

	/* Hides the value from the compiler, which would otherwise prepare this switch at every check of a hit. */
	asm volatile("" : "+r"(outcome));
	switch (outcome) {
	case MISS_renewal:
		/* The lease runs on, and has time for a few more tries if this one is lost. */
		flow = flow_find(flow_hash(node, &packet->key), &packet->key);
		if (flow)
			flow->renew_at = bpf_jiffies64() + node->lease_jiffies / 16 + 1;
		errand = ERRAND_NOTE;
		break;
	case MISS_unconfirmed:
		errand = ERRAND_NOTE;
		break;
	case MISS_tcp_control:
		/* After a SYN conntrack has to see the rest of the handshake; after an RST, any sign of life. */
		if (packet->tcp_flags & (TCP_SYN | TCP_RST) && flow_end(flow_hash(node, &packet->key), &packet->key) &&
		    packet->tcp_flags & TCP_RST)
			errand = ERRAND_RECORD_RESET;
		break;
	case MISS_not_ip:
	case MISS_protocol:
	case MISS_multicast:
		errand = ERRAND_LEARN;
		break;
	case MISS_switched_off:
		count(outcome);
		return;
	default:
		break;
	}

	if (packet->key.tuple.protocol == IPPROTO_TCP && !(packet->tcp_flags & TCP_RST))
		reset_withdraw(&packet->key);
	obstacle = predict(node, packet, errand);
	count(obstacle && errand == ERRAND_NOTE ? obstacle : outcome);
}
