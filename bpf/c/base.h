/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Kernel headers, and word-sized access to the addresses that maps keep as bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline
#define ALIGNED(n) __attribute__((aligned(n)))
#define UNROLLED _Pragma("unroll")
#define READ_ONCE(x) (*(const volatile typeof(x) *)&(x))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
/* Hides where a value has come from, so that the compiler neither works it out again at each use nor copies code for it. */
#define OPAQUE(x) asm volatile("" : "+r"(x))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/*
 * Addresses are arrays of bytes so that bpftool prints them legibly. Every one is aligned for these accessors. Where
 * there is room for IPv6, an IPv4 address takes the first four bytes and the rest is zero.
 */
#define IP(bytes) (*(__be32 *)(bytes))
#define WORD(bytes, i) (((__u64 *)(bytes))[i])
/* The header is declared packed, so its own field would be read byte by byte. */
#define ETHERTYPE(eth) (((__be16 *)(eth))[offsetof(struct ethhdr, h_proto) / sizeof(__be16)])
#define WORDS(object) (sizeof(object) / sizeof(__u64))

/*
 * Names the one value of an array. The loader points the name at the map, which spares each packet a look-up. Both
 * machines that Shunt is built for are little-endian and load unaligned words, and the programs rely on that too.
 */
#define ONLY_VALUE(map) struct map map##_value SEC(".data." #map)

/* Lets the next filter, and then OVS or the router, have the packet. */
#define TC_PASS TC_ACT_UNSPEC

/*
 * Values of an skb's tc_index. A packet that has no note cannot be confirmed. A redirected one meets the confirming hook
 * too, and must not vouch for itself. A disguised one has its own TCP flags in the low byte (routerhooks.h). A counted one
 * has missed on the uplink, and leaves the tunnel device's hook nothing to do.
 */
enum { UNNOTED = 0x5348, REDIRECTED = 0x5349, COUNTED = 0x534a, DISGUISED = 0x5400 };

/* CLOCK_MONOTONIC in units of 17 ms, which wraps after two years. */
#define COARSE_SHIFT 24
#define COARSE_SECONDS(n) ((n) * 1000000000ULL >> COARSE_SHIFT)

INLINE __u32 coarse_time(void)
{
	return bpf_ktime_get_coarse_ns() >> COARSE_SHIFT;
}

INLINE bool address_equal(const void *a, const void *b)
{
	return WORD(a, 0) == WORD(b, 0) && WORD(a, 1) == WORD(b, 1);
}

INLINE void address_copy(void *to, const void *from)
{
	WORD(to, 0) = WORD(from, 0);
	WORD(to, 1) = WORD(from, 1);
}

INLINE bool mac_equal(const __u8 *a, const __u8 *b)
{
	const __u16 *x = (const __u16 *)a, *y = (const __u16 *)b;

	return x[0] == y[0] && x[1] == y[1] && x[2] == y[2];
}

INLINE void mac_copy(__u8 *to, const __u8 *from)
{
	UNROLLED
	for (int i = 0; i < 3; i++)
		((__u16 *)to)[i] = ((const __u16 *)from)[i];
}

/* Copies a destination MAC and the source MAC that follows it. */
INLINE void macs_copy(void *to, const void *from)
{
	WORD(to, 0) = WORD(from, 0);
	((__u32 *)to)[2] = ((const __u32 *)from)[2];
}

INLINE __be16 ethertype_of(bool ipv6)
{
	return ipv6 ? bpf_htons(ETH_P_IPV6) : bpf_htons(ETH_P_IP);
}

INLINE void write_ethernet(struct ethhdr *eth, const void *macs, __be16 protocol)
{
	macs_copy(eth, macs);
	ETHERTYPE(eth) = protocol;
}

INLINE bool mac_is_zero(const __u8 *mac)
{
	const __u16 *x = (const __u16 *)mac;

	return !(x[0] | x[1] | x[2]);
}

INLINE bool mac_is_group(const __u8 *mac)
{
	return mac[0] & 1;
}

INLINE __u64 csum_carry(__u64 sum)
{
	return (sum & 0xffff) + (sum >> 16);
}

/* Folds a sum of up to eight 32-bit words into the 16-bit one's complement sum. */
INLINE __u16 csum_fold(__u64 sum)
{
	sum = csum_carry(csum_carry(sum));
	return sum + (sum >> 16);
}

/* Adds up a header without options. */
INLINE __u64 ip_words(const struct iphdr *ip)
{
	const __u32 *w = (const __u32 *)ip;

	return (__u64)w[0] + w[1] + w[2] + w[3] + w[4];
}

INLINE void ip_set_checksum(struct iphdr *ip)
{
	ip->check = 0;
	ip->check = ~csum_fold(ip_words(ip));
}

/* Two carries leave at most 0x10007, so a third could not lead to 0xffff. */
INLINE bool ip_intact(const struct iphdr *ip)
{
	return csum_carry(csum_carry(ip_words(ip))) == 0xffff;
}
