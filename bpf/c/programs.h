/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The programs that others go on to, or that the L3 agent runs. The kernel empties the map when it loses its pin. */
#pragma once

#include "base.h"

enum shared_program {
	PROGRAM_PORT,
	PROGRAM_ROUTER_IN,
	PROGRAM_ROUTER_OUT,
	PROGRAM_IMPORT,
	PROGRAM_LIMIT_IN,
	PROGRAM_LIMIT_OUT,
	SHARED_PROGRAMS,
};

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, SHARED_PROGRAMS);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u32));
} programs SEC(".maps");
