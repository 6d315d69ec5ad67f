/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A program that is never attached. `shunt trace` test-runs it to ask the live maps about a flow. It writes nothing. */
#pragma once

#include "natopen.h"

/* The "packet" that the program is given. */
struct probe {
	/* The kernel reads these bytes as an Ethernet header. */
	__u8 zero[16];
	struct flow_key key;
	/* Where the slow path sends the flow. */
	struct place output;
};

/* Whether a packet may take its path, or else why not. */
enum admission {
	/* Nothing opens on its network. */
	ADMISSION_NONE,
	ADMISSION_OPENS,
	ADMISSION_FOLLOWS,
	ADMISSION_ANSWERS,
	ADMISSION_STATELESS,
	ADMISSION_STOPPED,
	ADMISSION_ROUTED,
	ADMISSION_NO_PATHS,
	ADMISSION_NOT_READY,
	ADMISSION_TRACKED,
	ADMISSION_UNHEARD,
	ADMISSION_NO_RULE,
	ADMISSION_NO_ROOM,
	ADMISSION_TRANSLATED,
	ADMISSION_FILTERED,
	/* Added to any of the above if the path has a lease now. */
	ADMISSION_PATH_LEASED = 0x80,
};

/* Room that the stack lacks. Each process that loads the program has its own. */
struct work explain_work;

/* Returns the reason why the probe's packet could not be forwarded at all, if there is one. */
INLINE enum outcome read_probe(struct __sk_buff *skb, struct packet *packet, struct place *output)
{
	if (bpf_skb_load_bytes(skb, offsetof(struct probe, key), &packet->key, sizeof(packet->key)) ||
	    bpf_skb_load_bytes(skb, offsetof(struct probe, output), output, sizeof(*output)))
		return MISS_malformed;
	if (!switched_on())
		return MISS_switched_off;
	if (mac_is_group(packet->key.destination_mac))
		return MISS_multicast;
	return has_ports(&packet->key.tuple) || packet->key.tuple.protocol == icmp_of(packet->key.tuple.ipv6) ? HIT : MISS_protocol;
}

/* Returns HIT for a flow that has a lease, MISS_unconfirmed for one that would get one, or else the reason. */
__noinline enum outcome explain_lease(struct __sk_buff *skb)
{
	struct packet packet = { .ttl = 64, .tcp_flags = TCP_ACK };
	const struct node *node = this_node();
	const struct attachment *output;
	const struct device *device;
	enum outcome outcome;
	const struct flow *flow;
	__u64 now = bpf_jiffies64(), hash;
	struct place exit;

	outcome = read_probe(skb, &packet, &exit);
	if (outcome)
		return outcome;
	hash = flow_hash(node, &packet.key);
	flow = if_running(flow_find(hash, &packet.key), now);
	outcome = flow ? flow_serves(flow, leased_plan(&explain_work, flow, hash, &packet.key, now), &packet, now, ON_PORT) : MISS_unconfirmed;
	if (outcome == HIT || outcome == MISS_renewal)
		return HIT;
	outcome = predict(node, &packet, ACTION_EXPLAIN);
	if (outcome)
		return outcome;
	output = attachment_at(&exit, &device);
	if (!output)
		return MISS_slow_destination;
	return generation_in(&generations, output->slot) ? MISS_unconfirmed : MISS_suspended;
}

/* Gives the plan what admit would find in the lease of the packet's path, or returns why there can be none. */
INLINE enum admission plan_path(const struct flow_key *key, const struct attachment *input, const struct device *from,
				const struct place *exit, struct plan *plan)
{
	struct mac_key destination = mac_on(input->network, key->destination_mac);
	const struct owner *owner = bpf_map_lookup_elem(&macs, &destination);
	const struct attachment *output;
	const struct device *to;

	if (owner && owner->kind == OWNER_ROUTER)
		return ADMISSION_ROUTED;
	output = attachment_at(exit, &to);
	if (!output || !input->has_paths || !output->has_paths)
		return ADMISSION_NO_PATHS;
	plan->checks = checks_at(input, from, CHECK_INPUT) | checks_at(output, to, CHECK_OUTPUT);
	plan->input.slot = input->slot;
	plan->output.slot = output->slot;
	plan->ifindex = exit->ifindex;
	plan->vlan_tag = exit->segment;
	return ADMISSION_NONE;
}

/* Says which of may_open's conditions a packet has failed. */
INLINE enum admission why_not_first(const struct packet *packet, const struct zone_state *state, __u64 hash, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);

	if (state->ready_in != state->epoch + 1)
		return ADMISSION_NOT_READY;
	if ((packet->key.tuple.protocol == IPPROTO_UDP || state->has_taken_ports) && bucket && is_stamped(datagram_stamp(bucket, hash), hash, now))
		return ADMISSION_TRACKED;
	return packet->key.tuple.protocol == IPPROTO_UDP && !fragments_have_room(now) ? ADMISSION_NO_ROOM : ADMISSION_UNHEARD;
}

/* Asks what ports_admit or router_admits would, but changes no connection. */
__noinline enum admission explain_in_zone(const struct packet *packet, const struct plan *plan, __u32 zone, __u32 checks)
{
	const struct zone_state *state = zone_at(zone);
	__u32 now = coarse_time();
	struct match match;
	__u64 hash;

	if (!packet || !plan || !state)
		return ADMISSION_NONE;
	if (!(checks & CHECK_CONNECTION))
		return ask_ports(packet, plan, zone, checks, false) ? ADMISSION_STATELESS : ADMISSION_NO_RULE;
	hash = connection_hash(zone, &packet->key.tuple);
	if (connection_find(hash, zone, &packet->key.tuple, now, &match)) {
		if (match.status.flags & STATUS_TRACKED & ~STATUS_BOUND && (plan->hops || !is_open(match.status)))
			return ADMISSION_TRACKED;
		if (is_open(match.status))
			return ask_ports(packet, plan, zone, checks, match.end) ? ADMISSION_FOLLOWS + match.end : ADMISSION_NO_RULE;
	}
	if (!may_open(packet, hash, zone, now, checks & CHECK_INPUT))
		return why_not_first(packet, state, hash, now);
	if (!ask_ports(packet, plan, zone, checks, false))
		return ADMISSION_NO_RULE;
	if (!has_room(hash, zone, now))
		return ADMISSION_NO_ROOM;
	return ADMISSION_OPENS;
}

/* Of two answers on a routed path, a refusal counts first, and then one that speaks of a connection. */
INLINE enum admission stricter(enum admission a, enum admission b)
{
	return a > ADMISSION_STATELESS || b == ADMISSION_STATELESS ? a : b;
}

/* Asks the router on the path in work. inner is the packet as it is on the router's inner side. */
INLINE enum admission explain_in_router(const struct work *work, const struct packet *inner)
{
	const struct plan *plan = &work->plan;
	enum admission admission = explain_in_zone(inner, plan, FIRST_ROUTER_ZONE + plan->rewrite.router.slot, CHECK_CONNECTION);

	if (admission == ADMISSION_OPENS && !filters_admit(plan, &work->packet.key.tuple, &work->other.key.tuple))
		return ADMISSION_FILTERED;
	return admission;
}

/* Only TCP opens through SNAT and port forwarding, and only where the translation of its SYN can be foreseen. */
INLINE enum admission explain_translated(struct work *work)
{
	const struct plan *plan = &work->plan;
	bool outward = is_outward(work);

	work->time = coarse_time();
	if (work->packet.key.tuple.protocol != IPPROTO_TCP)
		return ADMISSION_TRANSLATED;
	if (!translate_packet(work, outward, false) && !translate_packet(work, outward, true))
		return ADMISSION_ROUTED;
	return stricter(stricter(explain_in_zone(&work->packet, plan, work->zones.input, plan->rewrite.input_checks),
				 explain_in_zone(&work->other, plan, work->zones.output, plan->rewrite.output_checks)),
			explain_in_router(work, outward ? &work->packet : &work->other));
}

INLINE enum admission explain_permission(struct work *work)
{
	const struct packet *in = &work->packet, *out = &work->other;
	const struct plan *plan = &work->plan;
	__u32 now = coarse_time();
	enum admission admission;

	if (is_for_a_service_port(&in->key.tuple))
		return ADMISSION_NONE;
	if (!is_opening(now) || (plan->hops && !is_granted(&opening_value.routed_until, now)))
		return ADMISSION_STOPPED;
	if (!plan->hops)
		return explain_in_zone(in, plan, work->zones.input, plan->checks);
	if (plan->checks & CHECK_TRANSLATION)
		return explain_translated(work);
	route_packet(&work->other, in, plan);
	admission = stricter(explain_in_zone(in, plan, work->zones.input, plan->rewrite.input_checks),
			     explain_in_zone(out, plan, work->zones.output, plan->rewrite.output_checks));
	if (!(plan->checks & CHECK_ROUTER))
		return admission;
	if (IP(in->key.tuple.source) == IP(out->key.tuple.source))
		in = out;
	return stricter(admission, explain_in_router(work, in));
}

__noinline enum admission explain_path(struct __sk_buff *skb)
{
	struct work *work = &explain_work;
	const struct attachment *input;
	const struct device *device;
	const struct flow_key *key;
	enum admission refusal;
	const struct flow *path;
	const struct plan *plan;
	struct place exit;
	__u64 hash;

	__builtin_memset(work, 0, offsetof(struct work, permissions));
	work->packet.tcp_flags = TCP_SYN;
	key = &work->packet.key;
	if (read_probe(skb, &work->packet, &exit) || !has_ports(&key->tuple))
		return ADMISSION_NONE;
	input = attachment_at(&key->input, &device);
	if (!input || !input->zone)
		return ADMISSION_NONE;
	work->zones.input = input->zone;
	path = any_path_of(this_node(), key, &hash);
	plan = path ? leased_plan(work, path, hash, key, bpf_jiffies64()) : NULL;
	if (plan) {
		work->plan = *plan;
		work->zones = path->zones;
		return explain_permission(work) | ADMISSION_PATH_LEASED;
	}
	refusal = plan_path(key, input, device, &exit, &work->plan);
	return refusal ?: explain_permission(work);
}

/* Returns an outcome in its lowest byte, and an admission in the next. */
SEC("tc")
int shunt_explain(struct __sk_buff *skb)
{
	return explain_lease(skb) | explain_path(skb) << 8;
}
