/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The operator's switches. They outlast upgrades and any release must be able to work them: never change a layout. */
#pragma once

#include "base.h"

enum mode { MODE_ON, MODE_OFF, MODE_DETACHED };

struct kill_switch {
	enum mode mode;
	/* Grows with every change here or in port_switches, so that the agent notices even one that is soon undone. */
	__u32 changes;
	/* Ports without an entry in port_switches are off. */
	bool only_chosen;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct kill_switch);
} kill_switch SEC(".maps");

ONLY_VALUE(kill_switch);

struct port_id {
	__u8 text[128];
};

/* Ports that were switched on or off one by one. Only the agent reads this. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 8192);
	__type(key, struct port_id);
	__type(value, bool);
} port_switches SEC(".maps");

INLINE bool switched_on(void)
{
	return READ_ONCE(kill_switch_value.mode) == MODE_ON;
}
