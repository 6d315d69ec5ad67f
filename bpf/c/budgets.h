/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Limits on what a port sends. OVS's policer and meters never see a hit, so every packet pays here, whichever way it then
 * takes. What is left for OVS is within the limit already, and passes. This is the only reason for which a hook drops.
 */
#pragma once

#include "killswitch.h"
#include "switch.h"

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

/* While nothing can hit, OVS enforces the limits alone, and they may no longer be these. */
INLINE bool is_within_budget(const struct __sk_buff *skb)
{
	struct attachment_key key = key_on(skb->ifindex, skb->vlan_present ? skb->vlan_tci : 0);
	struct budgets *port = bpf_map_lookup_elem(&budgets, &key);
	__u64 now;

	if (!port || !switched_on())
		return true;
	now = bpf_ktime_get_ns();
	return now > this_node()->alive_until ||
	       (pay(&port->policed_bytes, MAX(skb->len - ETH_HLEN, ETH_ZLEN + ETH_FCS_LEN), now) && pay(&port->packets, 1, now) &&
		pay(&port->metered_bytes, skb->len, now));
}
