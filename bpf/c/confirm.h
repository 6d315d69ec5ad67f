/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Confirming: a packet that leaves the node as predicted earns its flow a lease, and its path. */
#pragma once

#include "datagrams.h"
#include "note.h"
#include "tunnelsum.h"

/* Says whether the sent packet has the MACs that were predicted. A router chooses the destination itself. */
INLINE bool macs_as_predicted(const struct node *node, const struct prediction *prediction,
			      const struct flow_key *key, const struct flow_key *sent, bool to_port)
{
	if (!prediction->hops && !mac_equal(sent->destination_mac, key->destination_mac))
		return false;
	return mac_equal(sent->source_mac, prediction->distributed && !to_port ? node->dvr_mac : prediction->source_mac);
}

INLINE void copy_rewrite(struct plan *plan, const struct prediction *prediction, const struct flow_key *sent)
{
	plan->rewrites = true;
	plan->hops = prediction->hops;
	plan->dscp = sent->tuple.dscp;
	plan->rewrite.router = prediction->router;
	plan->rewrite.crossings = prediction->crossings;
	plan->rewrite.filters = prediction->filters;
	plan->rewrite.transit_generation = prediction->transit_generation;
	macs_copy(plan->rewrite.destination_mac, sent->destination_mac);
	ends_of(&plan->rewrite.ends, &sent->tuple);
}

/* Stores a lease with what keeps conntrack true of its flow, and says whether there was room. Overwrites key. */
INLINE bool grant(const struct node *node, struct flow_key *key, const struct prediction *prediction,
		  const struct packet *sent, const struct device *output, const struct plan *plan, __u64 now)
{
	__u64 hash = flow_hash(node, key);
	__u32 index = NO_STREAM;
	struct flow *flow;

	if (key->tuple.protocol == IPPROTO_TCP) {
		struct stream *stream = streams_open(node, key, sent, output, &index);

		if (!stream)
			return false;
		stream->zone = prediction->input_zone;
		stream->router = prediction->router_key;
		stream->flow_hash = hash;
	}
	flow = flow_store(node, hash, key, plan, now);
	if (!flow)
		return false;
	if (key->tuple.protocol == IPPROTO_TCP)
		flow->stream = index;
	else if (key->tuple.protocol == IPPROTO_UDP)
		renew_at_maturity(node, flow, &sent->key, key, prediction->written, now);
	return true;
}

/* Stores the lease of the path that a flow takes. Overwrites the tuple of key. */
__noinline int grant_path(struct flow_key *key, const struct plan *plan, __u32 input_zone, __u32 output_zone)
{
	const struct node *node = this_node();
	struct flow *path;

	if (!key || !plan)
		return 0;
	if (plan->hops)
		make_routed(key);
	else
		key->tuple = (struct tuple){ .dscp = key->tuple.dscp, .ipv6 = key->tuple.ipv6 };
	for (int again = 0; again < 2; again++) {
		path = flow_store(node, plan->hops ? flow_hash(node, key) : path_hash(node, key), key, plan, bpf_jiffies64());
		if (path)
			path->zones = (struct path_zones){ input_zone, output_zone };
		if (!(plan->checks & CHECK_TRANSLATION) || IP(plan->rewrite.ends.destination) == IP(key->tuple.destination))
			break;
		/* The next connection between these two addresses may lead elsewhere. See take_inward_path. */
		PORTS(&key->tuple) = IP(plan->rewrite.ends.destination);
	}
	return 0;
}

/* Gives the plan the checks of a confirmed packet's path, and says whether there may be one. to is its output port, if any. */
INLINE bool set_checks(struct plan *plan, const struct prediction *prediction, const struct attachment *end, const struct device *to,
		       bool translated, bool new_source)
{
	__u8 input = prediction->checks, output = checks_at(end, to, CHECK_OUTPUT);
	/* The answers go through another node's router. */
	bool one_way = prediction->distributed && !to;

	if (!input || !output || (one_way && translated))
		return false;
	/* Exclusions are looked at when a connection gets its entry in the router's zone, and these get none. */
	if (one_way && input & CHECK_EXCLUSIONS)
		return false;
	/* A floating namespace has no hooks, so a port beside it would get no hints. */
	if (prediction->hops > 1 && (prediction->distributed ? input : output) & CHECK_CONNECTION)
		return false;
	/* A port's rules could not be asked about a SYN whose source is yet to be chosen. */
	if (input & CHECK_TRANSLATION && new_source && output != CHECK_PATH)
		return false;
	plan->checks = input | output;
	plan->rewrite.input_checks = input & ~(CHECK_TRANSLATION | CHECK_EXCLUSIONS);
	plan->rewrite.output_checks = output;
	if (prediction->hops && !one_way)
		plan->checks |= CHECK_CONNECTION | CHECK_ROUTER;
	return true;
}

/* The packet's key names the place where it leaves. The plan already says how it does: device, tag and tunnel. */
INLINE void confirm(const struct node *node, const struct packet *packet, struct plan *plan)
{
	const struct flow_key *sent = &packet->key;
	__u64 now = bpf_jiffies64();
	const struct attachment *output;
	const struct device *device;
	struct prediction prediction;
	struct mac_key destination;
	struct counters *counted;
	struct expected seen;
	struct flow_key key;
	struct note *note;

	output = attachment_at(&sent->input, &device);
	if (!output)
		return;
	expect(&seen, output->network, packet);
	plan->output.slot = output->slot;
	plan->mtu = MIN(output->mtu, plan->tunnel_checksum ? MAX_SUMMED_MTU : 0xffff);

	note = note_read(node, &seen, now, &key, &prediction);
	if (!note || !macs_as_predicted(node, &prediction, &key, sent, device))
		return;
	plan->mtu = MIN(plan->mtu, prediction.mtu);
	if (prediction.hops || sent->tuple.dscp != key.tuple.dscp || !mac_equal(sent->source_mac, key.source_mac))
		copy_rewrite(plan, &prediction, sent);

	/* A flooded copy leaves where its destination is not. */
	destination = mac_on(seen.network, sent->destination_mac);
	plan->moves = generation_in(&moves, plan->output.slot);
	if (!mac_lives_at(&destination, &sent->input, device, &plan->by_learning))
		return;
	plan->output.generation = generation_in(&generations, plan->output.slot);
	if (!plan->output.generation || plan->output.generation > prediction.newest_generation)
		return;

	note_spend(note);
	plan->input = prediction.input;
	plan->expires = prediction.written + node->lease_jiffies;
	if (prediction.zone && output->zone &&
	    set_checks(plan, &prediction, output, device, !words_equal(key.tuple.source, sent->tuple.source, 4),
		       IP(key.tuple.source) != IP(sent->tuple.source))) {
		/* The seen tuple has served, and keeps the key's meanwhile. */
		seen.tuple = key.tuple;
		grant_path(&key, plan, prediction.zone, output->zone);
		plan->checks = 0;
		key.tuple = seen.tuple;
	}
	counted = my_counters();
	if (!counted || prediction.hinted)
		return;
	if (grant(node, &key, &prediction, packet, device, plan, now))
		counted->leases++;
	else
		counted->cache_full++;
}
