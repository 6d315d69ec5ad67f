// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * Shunt's fast path. It holds no firewall: it predicts what OVS will do with a packet (predict.h), watches whether
 * OVS does it (confirm.h), and then does the same to the flow's next packets until the lease ends (cache.h). A packet
 * that is not forwarded goes on to OVS. What conntrack misses meanwhile is kept for the agents (streams.h).
 */
#include "explain.h"
#include "tc.h"
#include "xdp.h"

/* Identifies the build whose layouts the pinned maps have. Like the kill switch, it never changes its own. */
struct build {
	__u8 digest[32];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct build);
} build SEC(".maps");

/* Keeps these in the type information, from which the Go side is generated. */
const struct probe *const exported_probe __attribute__((unused));
const enum outcome *const exported_outcomes __attribute__((unused));
const enum stream_flag *const exported_stream_flags __attribute__((unused));
const enum slot *const exported_slots __attribute__((unused));

char LICENSE[] SEC("license") = "Dual BSD/GPL";
