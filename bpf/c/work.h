/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Room for the packet at hand, where the stack has none or one step leaves it to the next. No hook interrupts another. */
#pragma once

#include "cache.h"

struct work {
	struct packet packet;
	struct plan plan;
	/* That of the path which the plan is for. */
	__u32 zone;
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

/* Clears the packet, for a parser. */
INLINE struct work *blank_work(void)
{
	struct work *work = my_work();

	if (work)
		__builtin_memset(&work->packet, 0, sizeof(work->packet));
	return work;
}
