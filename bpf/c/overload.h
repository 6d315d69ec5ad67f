/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * An overloaded ovs-vswitchd drops each cached flow that has had no packet for 100 ms, and may lose the upcall that
 * would bring it back. A lease's usual renewals are too rare for that, so they come far more often while it lasts.
 */
#pragma once

#include "base.h"

struct overload {
	bool losing_upcalls;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct overload);
} overload SEC(".maps");

ONLY_VALUE(overload);

/* Changes every 34 ms, so OVS keeps each flow that it would keep without acceleration. */
INLINE __u8 overload_period(void)
{
	return coarse_time() >> 1;
}

INLINE bool ovs_needs_a_packet(const __u8 *last_renewal)
{
	return UNLIKELY(overload_value.losing_upcalls) && *last_renewal != overload_period();
}
