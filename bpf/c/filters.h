/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * A router's ordered rules: those of its firewall groups, and those that keep connections out of the fast path. Like
 * iptables, the programs try them one by one. That is done only for a connection's first packet, and for one that misses.
 * What a filter does not allow goes to the router, which has the last word.
 */
#pragma once

#include "cache.h"

/*
 * A router numbers the filters for what enters by its devices in the low half of a byte, and those for what leaves in the
 * high half. A half that is zero stands for no filter. The filter zero allows all but the excluded connections.
 */
enum filter_number { FILTER_EXCLUSIONS = 0, FILTER_ENTERING = 0x0f, FILTER_LEAVING = 0xf0 };

/* So many rules keep an entry within a page of memory. */
enum filter_size { FILTER_PAGE_RULES = 48, FILTER_PAGES = 32 };

struct filter_rule {
	__u8 source[16];
	__u8 source_mask[16];
	__u8 destination[16];
	__u8 destination_mask[16];
	/* The first and the last. */
	__u16 source_ports[2];
	__u16 destination_ports[2];
	/* Zero is any. */
	__u8 protocol;
	bool allows;
} ALIGNED(8);

struct filter_key {
	__u16 slot;
	__u8 filter;
	bool ipv6;
	/* A filter's pages count from zero. */
	__u32 page;
};

struct filter_page {
	__u64 count;
	struct filter_rule rules[FILTER_PAGE_RULES];
};

/* The L3 agent writes a router's entries only while that is suspended. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 32768);
	__type(key, struct filter_key);
	__type(value, struct filter_page);
} router_filters SEC(".maps");

/* Returns the bits by which an address lies outside a prefix. */
INLINE __u64 bits_outside(const __u8 *address, const __u8 *prefix, const __u8 *mask)
{
	return ((WORD(address, 0) & WORD(mask, 0)) ^ WORD(prefix, 0)) | ((WORD(address, 1) & WORD(mask, 1)) ^ WORD(prefix, 1));
}

INLINE bool is_in_range(__u16 port, const __u16 *range)
{
	return port >= range[0] && port <= range[1];
}

INLINE bool rule_matches(const struct filter_rule *rule, const struct tuple *tuple)
{
	return is_in_range(tuple->destination_port, rule->destination_ports) &&
	       !(bits_outside(tuple->source, rule->source, rule->source_mask) |
		 bits_outside(tuple->destination, rule->destination, rule->destination_mask)) &&
	       is_in_range(tuple->source_port, rule->source_ports) && (!rule->protocol || rule->protocol == tuple->protocol);
}

enum ruling { RULING_REFUSED, RULING_ALLOWED, RULING_OPEN };

__noinline enum ruling page_decides(const struct filter_page *page, const struct tuple *tuple)
{
	if (!page || !tuple)
		return RULING_REFUSED;
	for (__u64 i = 0; i < FILTER_PAGE_RULES && i < page->count; i++) {
		if (rule_matches(&page->rules[i], tuple))
			return page->rules[i].allows ? RULING_ALLOWED : RULING_REFUSED;
	}
	return RULING_OPEN;
}

/* A filter refuses what none of its rules matches. */
__noinline bool filter_allows(__u32 slot, __u32 filter, const struct tuple *tuple)
{
	enum ruling ruling = RULING_OPEN;

	if (!tuple)
		return false;
	for (__u32 page = 0; page < FILTER_PAGES && ruling == RULING_OPEN; page++) {
		struct filter_key key = { .slot = slot, .filter = filter, .ipv6 = tuple->ipv6, .page = page };

		ruling = page_decides(bpf_map_lookup_elem(&router_filters, &key), tuple);
	}
	return ruling == RULING_ALLOWED;
}

/* Says whether a packet is left to its router, by what it is before or after that. */
INLINE bool is_excluded(__u32 slot, const struct tuple *in, const struct tuple *out)
{
	return !filter_allows(slot, FILTER_EXCLUSIONS, in) || !filter_allows(slot, FILTER_EXCLUSIONS, out);
}

INLINE bool passes_filter(__u32 slot, __u32 filter, const struct tuple *tuple)
{
	return !filter || filter_allows(slot, filter, tuple);
}

/*
 * Says whether the router on a path lets a first packet through. No path changes both ends of a packet, and a filter sees
 * it after DNAT and before SNAT.
 */
INLINE bool filters_admit(const struct plan *plan, const struct tuple *in, const struct tuple *out)
{
	const struct tuple *forwarded = IP(in->source) == IP(out->source) ? out : in;
	__u32 slot = plan->rewrite.router.slot, filters = plan->rewrite.filters;

	return !(plan->checks & CHECK_EXCLUSIONS && is_excluded(slot, in, out)) &&
	       passes_filter(slot, filters & FILTER_ENTERING, forwarded) && passes_filter(slot, filters & FILTER_LEAVING, forwarded);
}
