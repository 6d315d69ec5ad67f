/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Limits on what a port sends and receives. OVS's policer and meters never see a hit, so every packet pays here, whichever
 * way it then takes. What is left for OVS is within the limit already, and passes. A limit is the only reason for which an
 * input hook drops.
 */
#pragma once

#include "cache.h"
#include "killswitch.h"

#define COST_SHIFT 16

/* A token bucket, kept as the time at which it will be full again. */
struct budget {
	/* The nanoseconds that a byte or a packet takes, shifted left by COST_SHIFT. Zero is no limit. */
	__u64 cost;
	/* The time that an empty bucket takes to fill. */
	__u64 burst_ns;
	__u64 full_at;
};

/* In the order in which OVS applies them. */
struct budgets {
	/* As the kernel's policer counts: without the Ethernet header, and no less than a minimum frame. */
	struct budget policed_bytes;
	struct budget packets;
	struct budget metered_bytes;
	/* OVS meters only what comes from other nodes, and is for the port's own MAC. */
	struct budget received_packets;
	struct budget received_bytes;
	__u8 mac[6];
	/* The packets that were dropped, in either direction. */
	__u64 dropped_sent;
	__u64 dropped_received;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 8192);
	__type(key, struct attachment_key);
	__type(value, struct budgets);
} budgets SEC(".maps");

/* Cores that pay at the same moment may overdraw the bucket, which the next packets make up for. */
INLINE bool pay(struct budget *budget, __u64 units, __u64 now)
{
	__u64 price = budget->cost * units >> COST_SHIFT, full_at = READ_ONCE(budget->full_at);

	if (!price)
		return true;
	if (MAX(full_at, now) - now + price > budget->burst_ns)
		return false;
	if (full_at >= now || __sync_val_compare_and_swap(&budget->full_at, full_at, now + price) != full_at)
		__sync_fetch_and_add(&budget->full_at, price);
	return true;
}

/* Counts a packet that is to be dropped, and returns false. */
INLINE bool over_limit(void)
{
	struct counters *counted = my_counters();

	if (counted)
		counted->over_limit++;
	return false;
}

INLINE bool over_ports_limit(__u64 *dropped)
{
	__sync_fetch_and_add(dropped, 1);
	return over_limit();
}

/* For this long after an agent's time has run out, a lease that was granted before may still run. */
#define LAST_LEASE_NS 10000000000ULL

/* While nothing can hit, OVS enforces the limits alone, and they may no longer be these. */
INLINE bool budgets_apply(__u64 now)
{
	return switched_on() && now <= this_node()->alive_until + LAST_LEASE_NS;
}

INLINE bool pay_as_sent(const struct __sk_buff *skb)
{
	struct attachment_key key = key_on(skb->ifindex, skb->vlan_present ? skb->vlan_tci : 0);
	struct budgets *port = bpf_map_lookup_elem(&budgets, &key);
	__u64 now = bpf_ktime_get_ns();

	return !port || !budgets_apply(now) ||
	       (pay(&port->policed_bytes, MAX(skb->len - ETH_HLEN, ETH_ZLEN + ETH_FCS_LEN), now) && pay(&port->packets, 1, now) &&
		pay(&port->metered_bytes, skb->len, now)) ||
	       over_ports_limit(&port->dropped_sent);
}

/* Returns the budgets of a port if they are for what it receives under that MAC. */
INLINE struct budgets *receiver_at(struct attachment_key key, const __u8 *mac)
{
	struct budgets *port = bpf_map_lookup_elem(&budgets, &key);

	return port && mac_equal(port->mac, mac) ? port : NULL;
}

INLINE bool pay_as_received(struct budgets *port, __u32 bytes)
{
	__u64 now = bpf_ktime_get_ns();

	return !budgets_apply(now) || (pay(&port->received_packets, 1, now) && pay(&port->received_bytes, bytes, now)) ||
	       over_ports_limit(&port->dropped_received);
}

/* Is for a frame that is switched by a plan. input is the first word of its place, and macs begins with its destination. */
__noinline bool pay_as_delivered(const struct plan *plan, __u64 input, __u64 macs, __u32 bytes)
{
	struct budgets *port = plan ? receiver_at(key_on(plan->ifindex, plan->vlan_tag), (const __u8 *)&macs) : NULL;

	return !port || ((__s32)input > 0 && device_at(key_on(input, input >> 32))) || pay_as_received(port, bytes);
}

/* The same for a frame that is left to OVS. */
__noinline bool pay_as_arrived(const struct flow_key *key, __u32 bytes)
{
	const struct attachment *input;
	const struct device *device;
	struct mac_key destination;
	const struct owner *owner;
	struct budgets *port;
	struct place place;

	if (!key)
		return true;
	/* Linux 6.1 takes no argument of a global function for a map's key. */
	place = key->input;
	input = attachment_at(&place, &device);
	if (!input || device)
		return true;
	destination = mac_on(input->network, key->destination_mac);
	owner = bpf_map_lookup_elem(&macs, &destination);
	port = owner && owner->kind == OWNER_DEVICE ? receiver_at(owner->device, key->destination_mac) : NULL;
	return !port || pay_as_received(port, bytes);
}
