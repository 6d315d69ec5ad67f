/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What became of each packet. The field names are the reasons that `shunt status` prints. */
#pragma once

#include "base.h"

#define MISS_REASONS(X)                                                                            \
	X(switched_off)	       /* by `shunt fastpath off` */                                       \
	X(not_ip)	       /* ARP and the like */                                              \
	X(multicast)	       /* or broadcast */                                                  \
	X(vlan_tag)	       /* a tag that selects no network */                                 \
	X(malformed)	       /* truncated, or a wrong length or IP checksum */                   \
	X(ip_options)	       /* or IPv6 extension headers */                                     \
	X(fragment)                                                                                \
	X(protocol)	       /* neither TCP, UDP nor ping */                                     \
	X(service_port)	       /* DHCP, or a protocol that conntrack has to read */                \
	X(tcp_control)	       /* SYN, FIN, RST, or no ACK */                                      \
	X(tunnel_header)       /* an outer congestion mark, flag or checksum */                    \
	X(oversize)                                                                                \
	X(ttl)                                                                                     \
	X(no_headroom)	       /* the kernel would not resize the packet */                        \
	X(agent_silent)	       /* no sign of life for a minute */                                  \
	X(conntrack_settings)  /* TCP, where conntrack could not be made to tolerate gaps */       \
	X(unknown_input)       /* no such port, segment or tunnel peer */                          \
	X(suspended)	       /* the input's or the router's policy is changing */                \
	X(foreign_source)      /* the source address does not belong to the input */               \
	X(unknown_destination)                                                                     \
	X(slow_destination)    /* a port or router that stays on the slow path */                  \
	X(no_route)                                                                                \
	X(contested)	       /* another input expects the same packet */                         \
	X(unconfirmed)	       /* predicted, and now up to the slow path */                        \
	X(renewal)                                                                                 \
	X(deferred)	       /* its sender misses so often that it was not predicted */          \
	X(untranslated)	       /* its router has yet to be seen translating it */                  \
	X(excluded)	       /* its router has to see it, as for IPsec or a conntrack helper */

/* The offset of a packet's counter, in words. HIT also stands for "no objection so far". */
enum outcome {
	HIT,
#define X(name) MISS_##name,
	MISS_REASONS(X)
#undef X
	OUTCOMES
};

struct misses {
#define X(name) __u64 name;
	MISS_REASONS(X)
#undef X
};

struct counters {
	__u64 hits;
	struct misses misses;
	/* Confirmed packets whose flow got a lease, and those whose flow found no room. */
	__u64 leases;
	__u64 cache_full;
	/* Connections that have opened, and first packets whose connection found no room. */
	__u64 opened;
	__u64 table_full;
	/* Of the hits' frames, without tunnel headers and VLAN tags. */
	__u64 bytes;
	/* Packets that were dropped for a limit of their port. They are neither hits nor misses. */
	__u64 over_limit;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct counters);
} counters SEC(".maps");

INLINE struct counters *my_counters(void)
{
	return bpf_map_lookup_elem(&counters, &(__u32){ 0 });
}

INLINE void count(enum outcome outcome)
{
	__u64 *words = (__u64 *)my_counters();

	if (words && outcome < OUTCOMES)
		words[outcome]++;
}

/* The packets that came from one port, or were sent to one router. */
struct tally {
	__u64 hits;
	__u64 misses;
};

INLINE void tally(void *map, const __u32 *slot, const bool hit)
{
	struct tally *tally = bpf_map_lookup_elem(map, slot);

	if (tally && hit)
		tally->hits++;
	else if (tally)
		tally->misses++;
}
