/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Limits on floating IPs and on a gateway's addresses. The policers on a router's external device never see a hit. So hits
 * pay here, and so does each packet that those policers have passed, in a filter that follows them.
 */
#pragma once

#include "budgets.h"
#include "meters.h"
#include "routerdevice.h"

struct address_key {
	/* As in struct router_port. */
	__u32 router;
	__u8 address[4];
	/* The limit is on what is sent from the address. */
	__u32 outward;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, struct address_key);
	__type(value, struct budget);
} address_budgets SEC(".maps");

struct limited_gateway {
	/* Zero if none of the router's addresses has a limit. */
	__u32 router;
	/* Under which the router is on the external network. */
	__u8 mac[6];
};

/* By a router's slot. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, ROUTER_SLOTS);
	__type(key, __u32);
	__type(value, struct limited_gateway);
} limited_gateways SEC(".maps");

INLINE bool pay_for_address(__u32 router, __be32 address, const bool outward, __u32 bytes)
{
	struct address_key key = { .router = router, .outward = outward };
	struct budget *budget;

	IP(key.address) = address;
	budget = bpf_map_lookup_elem(&address_budgets, &key);
	return !budget || pay(budget, bytes, bpf_ktime_get_ns()) || over_limit();
}

enum payment { PAID, UNPAID_INWARD, UNPAID_OUTWARD };

/*
 * Is for an IPv4 packet that is routed by a plan. macs begins with its destination MAC. As the kernel counts, it has length
 * bytes on its way in, and outward_length on its way out.
 */
__noinline enum payment pay_at_gateway(const struct plan *plan, __u64 macs, __be32 destination, __u32 length, __u32 outward_length)
{
	const struct limited_gateway *gateway = plan ? bpf_map_lookup_elem(&limited_gateways, &(__u32){ plan->rewrite.router.slot }) : NULL;

	if (!gateway)
		return PAID;
	if (mac_equal((const __u8 *)&macs, gateway->mac) && !pay_for_address(gateway->router, destination, false, length))
		return UNPAID_INWARD;
	if (mac_equal(plan->rewrite.source_mac, gateway->mac) && !pay_for_address(gateway->router, IP(plan->rewrite.ends.source), true, outward_length))
		return UNPAID_OUTWARD;
	return PAID;
}

/* A qdisc counts the headers of each TCP segment that a packet will become. */
INLINE __u32 length_in_qdisc(const struct packet *packet)
{
	__u32 headers = packet->length - packet->payload, more = 0;

	if (packet->segmented && packet->payload)
		more = (packet->payload - 1U) / (packet->wire_size - headers);
	return ETH_HLEN + packet->length + more * (ETH_HLEN + headers);
}

/* Pays for all that a hit bypasses but its sender's limits, and says whether it may go on. */
INLINE bool hit_is_within_budget(const struct plan *plan, const struct packet *packet)
{
	const struct limited_gateway *gateway;
	__u64 macs = WORD(packet->key.destination_mac, 0);
	enum payment payment;

	if (!plan->hops)
		return LIKELY(!this_node()->meters_received) || pay_as_delivered(plan, WORD(&packet->key.input, 0), macs, ETH_HLEN + packet->length);
	gateway = bpf_map_lookup_elem(&limited_gateways, &plan->rewrite.router.slot);
	if (LIKELY(!gateway || !gateway->router) || packet->key.tuple.ipv6)
		return true;
	payment = pay_at_gateway(plan, macs, IP(packet->key.tuple.destination), packet->length, length_in_qdisc(packet));
	/* A router meters a packet before the policer on its way out drops it. */
	if (payment == UNPAID_OUTWARD && plan->rewrite.crossings)
		count_metered(plan->rewrite.router.slot, plan->rewrite.crossings, IP(packet->key.tuple.source),
			      IP(plan->rewrite.ends.destination), packet->length);
	return payment == PAID;
}

/* While nothing can hit, the policers enforce the limits alone, and they may no longer be these. */
INLINE int pay_in_router(struct __sk_buff *skb, const bool outward)
{
	const struct routing *state = bpf_map_lookup_elem(&routing, &(__u32){ 0 });
	__u32 field = outward ? offsetof(struct iphdr, saddr) : offsetof(struct iphdr, daddr);
	__be32 address;

	if (!state || !switched_on() || skb->protocol != bpf_htons(ETH_P_IP) ||
	    bpf_ktime_get_coarse_ns() > state->alive_until + LAST_LEASE_NS ||
	    bpf_skb_load_bytes(skb, ETH_HLEN + field, &address, sizeof(address)))
		return TC_PASS;
	return pay_for_address(skb->cb[DEVICE_ROUTER], address, outward, skb->wire_len) ? TC_PASS : TC_ACT_SHOT;
}

SEC("tc")
int shunt_limit_in(struct __sk_buff *skb)
{
	return pay_in_router(skb, false);
}

SEC("tc")
int shunt_limit_out(struct __sk_buff *skb)
{
	return pay_in_router(skb, true);
}
