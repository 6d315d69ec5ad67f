/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Conntrack gives a UDP connection its long timeout at the first packet that follows both an answer and the
 * connection's first two seconds. Renewals are brought forward so that it sees that packet, which may be the last.
 */
#pragma once

#include "streams.h"

/* Returns the flow that answers a sent packet, if it is in use. Overwrites key. */
INLINE struct flow *answering_flow(const struct node *node, const struct flow_key *sent, struct flow_key *key)
{
	struct flow *flow;

	key->input = sent->input;
	mac_copy(key->destination_mac, sent->source_mac);
	mac_copy(key->source_mac, sent->destination_mac);
	tuple_reverse(&key->tuple, &sent->tuple);
	flow = flow_find(flow_hash(node, key), key);
	return flow && !flow_lapsed(flow) ? flow : NULL;
}

/*
 * Follows the storing of a UDP flow's lease, for a packet that entered at the time written. Conntrack may have seen it
 * only just now, so the connection's age counts from then. Overwrites key.
 */
INLINE void renew_at_maturity(const struct node *node, struct flow *flow, const struct flow_key *sent,
			      struct flow_key *key, __u32 written, __u32 now)
{
	__u32 youth = now - written + node->udp_youth_jiffies, left;

	if (!flow->matures) {
		struct flow *first = answering_flow(node, sent, key);

		if (!first) {
			flow->matures = written + youth;
		} else if (first->matures - written <= youth) {
			flow->matures = first->matures;
		} else {
			/* The answer comes late, so the very next packet counts, whichever end sends it. */
			flow->matures = written;
			first->renewal_margin = node->lease_jiffies;
		}
	}
	left = flow->matures - written;
	if (left > youth)
		return;
	/* A routed flow may have waited for its translation, and its connection is then older than it looks. */
	if (flow->plan.hops)
		left = MIN(left, node->lease_jiffies / 16 + 1);
	if (left < node->lease_jiffies - flow->renewal_margin)
		flow->renewal_margin = node->lease_jiffies - left;
}
