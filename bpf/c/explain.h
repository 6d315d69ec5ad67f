/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A program that is never attached. `shunt trace` test-runs it to ask the live maps about a flow. */
#pragma once

#include "input.h"

/* The "packet" that the program is given. */
struct probe {
	/* The kernel reads these bytes as an Ethernet header. */
	__u8 zero[16];
	struct flow_key key;
	/* Where the slow path sends the flow. */
	struct place output;
};

/* Returns HIT for a flow that has a lease, MISS_unconfirmed for one that would get one, or else the reason. */
SEC("tc")
int shunt_explain(struct __sk_buff *skb)
{
	struct packet packet = { .ttl = 64, .tcp_flags = TCP_ACK };
	const struct node *node = this_node();
	const struct attachment *output;
	const struct device *device;
	enum outcome outcome;
	struct found found = {};
	struct probe probe;
	struct plan plan;

	if (bpf_skb_load_bytes(skb, 0, &probe, sizeof(probe)))
		return MISS_malformed;
	if (!switched_on())
		return MISS_switched_off;
	packet.key = probe.key;
	if (mac_is_group(packet.key.destination_mac))
		return MISS_multicast;
	if (packet.key.tuple.protocol != IPPROTO_TCP && packet.key.tuple.protocol != IPPROTO_UDP)
		return MISS_protocol;

	outcome = look_up(node, &packet, &found, &plan, false);
	if (outcome == HIT || outcome == MISS_renewal)
		return HIT;
	outcome = predict(node, &packet, ACTION_EXPLAIN);
	if (outcome)
		return outcome;
	output = attachment_at(&probe.output, &device);
	if (!output)
		return MISS_slow_destination;
	return generation_in(&generations, output->slot) ? MISS_unconfirmed : MISS_suspended;
}
