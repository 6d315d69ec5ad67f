/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Reading translations off the packets that cross a router. The kernel forwards a packet without a pause, so the one that
 * leaves a namespace is the last that has entered it on that core. Nothing that a guest writes pairs the two, and it
 * cannot have a neighbour's packet taken for its own. A packet that waits for ARP shows nothing.
 */
#pragma once

#include "routerdevice.h"
#include "work.h"

/*
 * By a router's slot, the generation in which it is watched. The L3 agent sets that once it has seen that none of the
 * router's connections has a helper, which would have to read every packet.
 */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, ROUTER_SLOTS);
	__type(key, __u32);
	__type(value, __u32);
} watched_routers SEC(".maps");

/* Reads a whole TCP or UDP packet over IPv4, and says whether it is one. Sets identity to what no router changes. */
INLINE bool read_ends(struct __sk_buff *skb, struct ends *ends, __u64 *identity)
{
	struct { struct iphdr ip; __be32 ports; } headers;

	if (skb->protocol != bpf_htons(ETH_P_IP) || bpf_skb_load_bytes(skb, ETH_HLEN, &headers, sizeof(headers)) ||
	    ip_first_byte(&headers.ip) != IP_PLAIN || ip_is_fragment(&headers.ip))
		return false;
	IP(ends->source) = headers.ip.saddr;
	IP(ends->destination) = headers.ip.daddr;
	PORTS(ends) = bpf_ntohl(headers.ports);
	*identity = headers.ip.protocol | headers.ip.id << 8 | (__u64)headers.ip.tot_len << 24;
	return headers.ip.protocol == IPPROTO_TCP || headers.ip.protocol == IPPROTO_UDP;
}

/* Keeps a packet that enters a router in mind, and says whether it does. */
__noinline bool watch_entering(struct __sk_buff *skb)
{
	__u32 slot = skb->cb[DEVICE_ZONE] - FIRST_ROUTER_ZONE, generation = generation_in(&watched_routers, slot);
	struct work *work = my_work();
	struct entered *entered;

	if (!work)
		return false;
	entered = &work->entered;
	entered->ifindex = 0;
	if (!generation || !zone_of_router(skb) || !read_ends(skb, &entered->translation.key.ends, &entered->identity))
		return false;
	entered->translation.key.router = (struct slot_generation){ slot, generation };
	entered->translation.key.protocol = (__u8)entered->identity;
	entered->ifindex = skb->ifindex;
	entered->from_gateway = skb->cb[DEVICE_IS_GATEWAY];
	entered->binds = false;
	return true;
}

enum sighting { NOT_WATCHED, UNCHANGED, TRANSLATED };

/* Writes down what a router has done to a packet that leaves it. */
__noinline enum sighting watch_leaving(struct __sk_buff *skb)
{
	struct work *work = my_work();
	struct translation *there, back;
	__u64 identity;
	bool unchanged;

	if (!work || !skb->ingress_ifindex || skb->ingress_ifindex != work->entered.ifindex)
		return NOT_WATCHED;
	there = &work->entered.translation;
	if (skb->cb[DEVICE_ZONE] != FIRST_ROUTER_ZONE + there->key.router.slot || !read_ends(skb, &there->ends, &identity) ||
	    identity != work->entered.identity)
		return NOT_WATCHED;
	work->entered.ifindex = 0;
	unchanged = same_ends(&there->ends, &there->key.ends);
	/* What conntrack finds invalid leaves as it came. So only the outside can show that a connection has no SNAT. */
	if (!unchanged || work->entered.from_gateway) {
		there->seen = time_in(work, bpf_jiffies64());
		translation_reverse(&back, there);
		translation_write(there);
		translation_write(&back);
	}
	return unchanged ? UNCHANGED : TRANSLATED;
}

/* A router's hooks on the userspace datapath, where nothing opens. */
SEC("tc")
int shunt_watch_in(struct __sk_buff *skb)
{
	watch_entering(skb);
	return TC_PASS;
}

SEC("tc")
int shunt_watch_out(struct __sk_buff *skb)
{
	watch_leaving(skb);
	return TC_PASS;
}
