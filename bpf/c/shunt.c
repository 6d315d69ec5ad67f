// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * Shunt's fast path. It predicts what OVS will do with a packet (predict.h), watches whether OVS does it (confirm.h), and
 * then does the same until the lease ends (cache.h): to the flow's next packets, and to those of new connections between
 * the same ends that the ports' rules allow (open.h). A packet that is not forwarded goes on to OVS unchanged.
 */
#include "explain.h"
#include "routerhooks.h"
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
const struct import *const exported_import __attribute__((unused));
const enum state *const exported_states __attribute__((unused));
const enum status_flag *const exported_status_flags __attribute__((unused));
const enum check *const exported_checks __attribute__((unused));
const enum set *const exported_sets __attribute__((unused));
const enum zone_range *const exported_zone_range __attribute__((unused));
const enum path_kind *const exported_path_kinds __attribute__((unused));
const enum shared_program *const exported_shared_programs __attribute__((unused));
const enum router_device *const exported_router_device __attribute__((unused));
const enum stream_run *const exported_stream_run __attribute__((unused));
const enum encapsulation *const exported_encapsulations __attribute__((unused));
const struct budget *const exported_budget __attribute__((unused));
const struct plan *const exported_plan __attribute__((unused));
const struct meter_rule *const exported_meter_rule __attribute__((unused));
const struct filter_rule *const exported_filter_rule __attribute__((unused));
const enum filter_number *const exported_filter_numbers __attribute__((unused));
const enum filter_size *const exported_filter_sizes __attribute__((unused));
const enum router_mark *const exported_router_mark __attribute__((unused));
const enum slot *const exported_slots __attribute__((unused));

char LICENSE[] SEC("license") = "Dual BSD/GPL";
