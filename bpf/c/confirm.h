/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Confirming: a packet that leaves the node as predicted earns its flow a lease. */
#pragma once

#include "note.h"

INLINE void copy_tunnel(struct tunnel *tunnel, const struct ethhdr *eth, const struct vxlan_outer *outer)
{
	macs_copy(tunnel->destination_mac, eth);
	IP(tunnel->source) = outer->ip.saddr;
	IP(tunnel->destination) = outer->ip.daddr;
	tunnel->vni = bpf_ntohl(outer->vxlan.vni) >> 8;
	tunnel->source_port = bpf_ntohs(outer->udp.source);
	tunnel->destination_port = bpf_ntohs(outer->udp.dest);
	tunnel->dscp = outer->ip.tos >> 2;
	tunnel->ttl = outer->ip.ttl;
	tunnel->dont_fragment = outer->ip.frag_off;
}

INLINE void copy_rewrite(struct plan *plan, const struct prediction *prediction, const struct flow_key *sent)
{
	plan->routed = true;
	plan->mtu = MIN(plan->mtu, prediction->router_mtu);
	plan->rewrite.router = prediction->router;
	plan->rewrite.transit_generation = prediction->transit_generation;
	macs_copy(plan->rewrite.destination_mac, sent->destination_mac);
	IP(plan->rewrite.source) = IP(sent->tuple.source);
	IP(plan->rewrite.destination) = IP(sent->tuple.destination);
}

/* The packet's key names the place where it leaves. The plan already says how it does: device, tag and tunnel. */
INLINE void confirm(const struct node *node, const struct packet *packet, struct plan *plan)
{
	const struct flow_key *sent = &packet->key;
	__u64 now = bpf_jiffies64();
	const struct attachment *output;
	const struct device *device;
	struct prediction prediction;
	struct counters *counted;
	struct expected seen;
	struct note *note;

	output = attachment_at(&sent->input, &device);
	if (!output)
		return;
	expect(&seen, output->network, packet);
	plan->output.slot = output->slot;
	plan->mtu = output->mtu;

	note = note_read(node, &seen, now, &prediction);
	if (!note)
		return;
	if (prediction.router.generation)
		copy_rewrite(plan, &prediction, sent);
	else if (!mac_equal(sent->destination_mac, prediction.key.destination_mac))
		return;

	/* A flooded copy leaves where its destination is not. */
	mac_copy(seen.source.mac, sent->destination_mac);
	if (!mac_lives_at(&seen.source, &sent->input))
		return;
	plan->output.generation = generation_in(&generations, plan->output.slot);
	if (!plan->output.generation || plan->output.generation > prediction.newest_generation)
		return;

	note_spend(note);
	plan->input = prediction.input;
	plan->expires = prediction.written + node->lease_jiffies;
	counted = my_counters();
	if (!counted)
		return;
	if (flow_store(node, &prediction.key, plan, now))
		counted->leases++;
	else
		counted->cache_full++;
}
