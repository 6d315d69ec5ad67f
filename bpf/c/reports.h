/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Reports. OVS never sees the first packet of a connection that opens here, so the programs send its headers to the agent
 * if the port is logged or watched. Drops need no such thing: they are all OVS's.
 */
#pragma once

#include "budgets.h"
#include "rules.h"
#include "work.h"

/* Each has a limit of its own. A connection that both want counts as logged. */
enum audience { AUDIENCE_LOG, AUDIENCE_WATCH, AUDIENCES };

struct interest {
	/* The connections that this policy allows are wanted. Zero is none. */
	__u32 policy;
	/* The port's OpenFlow number. */
	__u32 port;
	struct budget reports;
	/* First packets that were over the budget, or found the ring full. */
	__u64 unreported;
};

struct interests {
	struct interest of[AUDIENCES];
};

/* By a port's slot. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SLOTS);
	__type(key, __u32);
	__type(value, struct interests);
} interests SEC(".maps");

/* IPv6, and TCP with all its options. */
#define REPORTED_BYTES 100

struct report {
	__u32 port;
	bool egress;
	/* The headers are from before so many routers. The MACs and the IPv4 addresses below are from after them. */
	__u8 hops;
	__u16 size;
	__u8 macs[12];
	__u8 source[4];
	__u8 destination[4];
	__u8 headers[REPORTED_BYTES];
} ALIGNED(8);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
	__type(value, struct report);
} reports SEC(".maps");

INLINE bool has_interest(__u32 slot)
{
	const struct interests *all = bpf_map_lookup_elem(&interests, &slot);

	return all && all->of[AUDIENCE_LOG].policy | all->of[AUDIENCE_WATCH].policy;
}

/* Returns who wants a first packet that the port in a slot sends or receives. */
INLINE struct interest *interest_in(__u32 slot, const struct tuple *tuple, bool egress)
{
	struct interests *all = bpf_map_lookup_elem(&interests, &slot);

	if (!all)
		return NULL;
	UNROLLED
	for (int i = 0; i < AUDIENCES; i++) {
		__u32 policy = READ_ONCE(all->of[i].policy);

		if (policy && policy_allows(policy, egress, tuple, tuple->destination_port, egress ? tuple->destination : tuple->source))
			return &all->of[i];
	}
	return NULL;
}

/* Reports the packet in work for the port at one end of its path. */
__noinline int report_opening(struct __sk_buff *skb, bool egress)
{
	const struct work *work = my_work();
	const struct packet *packet;
	struct interest *interest;
	struct report report = {};
	__u64 last;

	if (!work)
		return 0;
	packet = !egress && work->plan.hops ? &work->other : &work->packet;
	interest = interest_in(egress ? work->plan.input.slot : work->plan.output.slot, &packet->key.tuple, egress);
	if (!interest)
		return 0;
	report.port = interest->port;
	report.egress = egress;
	report.hops = egress ? 0 : work->plan.hops;
	macs_copy(report.macs, packet->key.destination_mac);
	IP(report.source) = IP(packet->key.tuple.source);
	IP(report.destination) = IP(packet->key.tuple.destination);
	report.size = MIN(packet->length, REPORTED_BYTES);
	/* The verifier of Linux 6.1 learns no lower bound from a comparison with zero. */
	last = report.size - 1;
	OPAQUE(last);
	if (!pay(&interest->reports, 1, bpf_ktime_get_ns()) || last >= REPORTED_BYTES ||
	    bpf_skb_load_bytes(skb, packet->front, report.headers, last + 1) || bpf_ringbuf_output(&reports, &report, sizeof(report), 0))
		__sync_fetch_and_add(&interest->unreported, 1);
	return 0;
}

/* Reports the packet in work for the ends at which it begins a connection, if anyone wants that. */
INLINE void report_openings(struct __sk_buff *skb, const struct work *work, __u32 ends)
{
	if (ends & CHECK_INPUT && has_interest(work->plan.input.slot))
		report_opening(skb, true);
	if (ends & CHECK_OUTPUT && has_interest(work->plan.output.slot))
		report_opening(skb, false);
}
