/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Room for the packet at hand, where the stack has none or one step leaves it to the next. No hook interrupts another. */
#pragma once

#include "cache.h"

struct work {
	struct packet packet;
	struct plan plan;
	/* The packet as a router sends it on, or as it is read for a hint if the parser has refused it. */
	struct packet other;
	/* Those of the path which the plan is for. */
	struct path_zones zones;
	/* That path's lease is near its end. */
	bool renewal_due;
	/* The coarse_time of one jiffy. */
	__u32 time;
	__u64 jiffies;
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

/* Clears the packet, for a parser. */
INLINE struct work *blank_work(void)
{
	struct work *work = my_work();

	if (work)
		__builtin_memset(&work->packet, 0, sizeof(work->packet));
	return work;
}
