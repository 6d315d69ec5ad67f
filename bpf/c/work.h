/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Room for the packet at hand, where the stack has none or one step leaves it to the next. No hook interrupts another. */
#pragma once

#include "cache.h"

/* A plan that this core has copied from the cache, and found whole. The tag is its checksum, bound to its key's hash. */
struct copied_plan {
	__u64 tag;
	struct plan plan;
};

/* The packet that is crossing a router. See natwatch.h. */
struct entered {
	struct translation translation;
	__u64 identity;
	/* Of the router's device. Zero if there is no such packet. */
	__u32 ifindex;
	bool from_gateway;
	/* It is a SYN whose connection is to be followed from here on. */
	bool binds;
};

#define COPIED_PLANS 64
#define KEPT_PERMISSIONS 256

struct work {
	struct packet packet;
	struct plan plan;
	/* The packet as a router sends it on, or as it is read for a hint if the parser has refused it. */
	struct packet other;
	struct source_key source;
	struct translation translation;
	struct entered entered;
	/* Those of the path which the plan is for. */
	struct path_zones zones;
	/* That path's lease is near its end. */
	bool renewal_due;
	/* The coarse_time of one jiffy. */
	__u32 time;
	__u64 jiffies;
	/* The keyed hashes of questions that ports have lately answered with ALLOWED (open.h). */
	__u64 permissions[KEPT_PERMISSIONS];
	struct copied_plan copies[COPIED_PLANS];
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct work);
} work SEC(".maps");

INLINE struct work *my_work(void)
{
	return bpf_map_lookup_elem(&work, &(__u32){ 0 });
}

/* Is coarse_time, without its call into the kernel for all but the first packet of a jiffy. */
INLINE __u32 time_in(struct work *work, __u64 jiffies)
{
	if (UNLIKELY(work->jiffies != jiffies)) {
		work->jiffies = jiffies;
		work->time = coarse_time();
	}
	return work->time;
}

/* Says whether the copy is whole. hash is that of the lease's key, plus its DSCP. */
__noinline bool copy_lease(struct copied_plan *copy, const struct flow *lease, __u64 hash)
{
	__u64 checksum;

	if (!copy || !lease)
		return false;
	checksum = copy_plan(hash, &copy->plan, &lease->plan);
	if (checksum != READ_ONCE(lease->checksum)) {
		copy->tag = copy->plan.expires = 0;
		return false;
	}
	copy->tag = checksum ^ hash;
	return true;
}

/* Returns a lease's plan if the lease holds. The packets of a burst mostly find the copy that the first has made. */
INLINE struct plan *leased_plan(struct work *work, const struct flow *lease, __u64 hash, const struct flow_key *key, __u64 now)
{
	struct copied_plan *copy = &work->copies[hash % COPIED_PLANS];

	OPAQUE(copy);
	hash += key->tuple.dscp;
	if (UNLIKELY(copy->tag != (READ_ONCE(lease->checksum) ^ hash)) && !copy_lease(copy, lease, hash))
		return NULL;
	return plan_holds(&copy->plan, now) ? &copy->plan : NULL;
}

/* Clears the packet, for a parser. */
INLINE struct work *blank_work(void)
{
	struct work *work = my_work();

	if (work)
		__builtin_memset(&work->packet, 0, sizeof(work->packet));
	return work;
}
