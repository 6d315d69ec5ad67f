/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Metering: a routed packet that skips its router's iptables is counted as the metering agent's chains there would count it. */
#pragma once

#include "router.h"

/* How a packet meets its router's gateway. */
enum crossing { CROSSING_INWARD = 1, CROSSING_OUTWARD = 2 };

/* The addresses are those on the router's inner side. */
struct meter_rule {
	/* The label's key in meter_counts. */
	__u64 counter;
	__u8 source[4];
	__u8 source_mask[4];
	__u8 destination[4];
	__u8 destination_mask[4];
	enum crossing crossing;
	/* A packet that matches skips the label's later rules. */
	bool excluded;
};

/* So many keep an entry within a page. */
#define MAX_METER_RULES 120

/* A label's rules follow one another. */
struct meter_rules {
	__u64 count;
	struct meter_rule rules[MAX_METER_RULES];
};

/* The L3 agent copies these from the routers' chains. The key is a router's slot. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, ROUTER_SLOTS);
	__type(key, __u32);
	__type(value, struct meter_rules);
} meter_rules SEC(".maps");

struct meter_count {
	__u64 packets;
	__u64 bytes;
};

/*
 * The metering agent makes, reads and deletes the entries. They outlast upgrades, so that no packet goes unreported: never
 * change the layout or the size.
 */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, __u64);
	__type(value, struct meter_count);
} meter_counts SEC(".maps");

/* Returns the crossings that a router's labels could count an IPv4 packet for. */
INLINE __u8 metered_crossings(const __u32 *slot, const struct router_port *port, const struct route *route)
{
	return bpf_map_lookup_elem(&meter_rules, slot) ? port->gateway * CROSSING_INWARD | route->gateway * CROSSING_OUTWARD : 0;
}

__noinline int count_metered(__u32 slot, __u32 crossings, __be32 source, __be32 destination, __u32 length)
{
	const struct meter_rules *labels = bpf_map_lookup_elem(&meter_rules, &slot);
	__u64 excluded = 0;

	if (!labels)
		return 0;
	for (__u64 i = 0; i < MAX_METER_RULES && i < labels->count; i++) {
		const struct meter_rule *rule = &labels->rules[i];
		struct meter_count *count;

		if (!(rule->crossing & crossings) || (source & IP(rule->source_mask)) != IP(rule->source) ||
		    (destination & IP(rule->destination_mask)) != IP(rule->destination) || rule->counter == excluded)
			continue;
		if (rule->excluded) {
			excluded = rule->counter;
			continue;
		}
		count = bpf_map_lookup_elem(&meter_counts, &rule->counter);
		if (count) {
			count->packets++;
			count->bytes += length;
		}
	}
	return 0;
}
