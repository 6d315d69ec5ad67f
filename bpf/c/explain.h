/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A program that is never attached. `shunt trace` test-runs it to ask the live maps about a flow. It writes nothing. */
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
	/* Added to any of the above if the path has a lease now. */
	ADMISSION_PATH_LEASED = 0x80,
};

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
	return packet->key.tuple.protocol == IPPROTO_TCP || packet->key.tuple.protocol == IPPROTO_UDP ? HIT : MISS_protocol;
}

/* Returns HIT for a flow that has a lease, MISS_unconfirmed for one that would get one, or else the reason. */
__noinline enum outcome explain_lease(struct __sk_buff *skb)
{
	struct packet packet = { .ttl = 64, .tcp_flags = TCP_ACK };
	const struct node *node = this_node();
	const struct attachment *output;
	const struct device *device;
	enum outcome outcome;
	struct found found = {};
	struct place exit;
	struct plan plan;

	outcome = read_probe(skb, &packet, &exit);
	if (outcome)
		return outcome;
	outcome = look_up(node, &packet, &found, &plan, false);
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

	if ((owner && owner->kind == OWNER_ROUTER) || (!from && is_from_dvr(this_node(), key)))
		return ADMISSION_ROUTED;
	output = attachment_at(exit, &to);
	if (!output || !checks_at(from, CHECK_INPUT) || !checks_at(to, CHECK_OUTPUT))
		return ADMISSION_NO_PATHS;
	plan->checks = checks_at(from, CHECK_INPUT) | checks_at(to, CHECK_OUTPUT);
	plan->input.slot = input->slot;
	plan->output.slot = output->slot;
	plan->ifindex = exit->ifindex;
	return ADMISSION_NONE;
}

/* Says which of may_open's conditions a packet has failed. */
INLINE enum admission why_not_first(const struct packet *packet, const struct zone_state *state, __u64 hash, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);

	if (state->ready_in != state->epoch + 1)
		return ADMISSION_NOT_READY;
	if (packet->key.tuple.protocol == IPPROTO_UDP && bucket && is_stamped(datagram_stamp(bucket, hash), hash, now))
		return ADMISSION_TRACKED;
	return packet->key.tuple.protocol == IPPROTO_UDP && !fragments_have_room(now) ? ADMISSION_NO_ROOM : ADMISSION_UNHEARD;
}

/* Asks what admit would, but changes no connection. */
INLINE enum admission explain_permission(const struct packet *packet, const struct plan *plan, __u32 zone)
{
	const struct zone_state *state = zone_at(zone);
	__u32 now = coarse_time();
	struct bucket *bucket;
	struct match match;
	__u64 hash, way;

	if (!state || is_for_a_service_port(&packet->key.tuple))
		return ADMISSION_NONE;
	if (!is_opening(now))
		return ADMISSION_STOPPED;
	if (!(plan->checks & CHECK_CONNECTION))
		return ask_ports(packet, plan, zone, false) ? ADMISSION_STATELESS : ADMISSION_NO_RULE;
	hash = connection_hash(zone, &packet->key.tuple);
	if (connection_find(hash, zone, &packet->key.tuple, now, &match)) {
		if (is_open(match.status))
			return ask_ports(packet, plan, zone, match.end) ? ADMISSION_FOLLOWS + match.end : ADMISSION_NO_RULE;
		if (match.status.flags & STATUS_HANDED_OVER)
			return ADMISSION_TRACKED;
	}
	if (!may_open(packet, hash, zone, now, plan->checks & CHECK_INPUT))
		return why_not_first(packet, state, hash, now);
	if (!ask_ports(packet, plan, zone, false))
		return ADMISSION_NO_RULE;
	way = connection_vacancy(hash, now);
	bucket = bucket_of(hash);
	asm volatile("" : "+r"(way));
	if (state->untracked >= opening_value.quota || !bucket || way >= BUCKET_WAYS || !may_replace(status_at(&bucket->status[way]), now))
		return ADMISSION_NO_ROOM;
	return ADMISSION_OPENS;
}

INLINE bool path_is_leased(const struct flow_key *key, struct plan *plan)
{
	__u64 hash = path_hash(this_node(), key);
	const struct flow *path = path_find(hash, key);

	return path && flow_leased(path, hash, key, bpf_jiffies64(), plan);
}

__noinline enum admission explain_path(struct __sk_buff *skb)
{
	struct packet packet = { .tcp_flags = TCP_SYN };
	const struct attachment *input;
	const struct device *device;
	enum admission refusal = ADMISSION_NONE;
	struct plan plan = {};
	struct place exit;
	bool leased;
	__u32 zone;

	if (read_probe(skb, &packet, &exit))
		return ADMISSION_NONE;
	input = attachment_at(&packet.key.input, &device);
	if (!input || !input->zone)
		return ADMISSION_NONE;
	zone = input->zone;
	leased = path_is_leased(&packet.key, &plan);
	if (!leased)
		refusal = plan_path(&packet.key, input, device, &exit, &plan);
	return refusal ?: explain_permission(&packet, &plan, zone) | leased * ADMISSION_PATH_LEASED;
}

/* Returns an outcome in its lowest byte, and an admission in the next. */
SEC("tc")
int shunt_explain(struct __sk_buff *skb)
{
	return explain_lease(skb) | explain_path(skb) << 8;
}
