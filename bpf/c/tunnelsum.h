/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The checksum of VXLAN's UDP header, which the userspace datapath always sets over IPv6. Only XDP can take it: there
 * a frame is in one piece, and its inner checksum is not left to a NIC.
 */
#pragma once

#include "vxlan.h"

/* The most that bpf_csum_diff takes at once. */
#define CHUNK 512
#define MAX_CHUNKS 32
#define MAX_SUMMED (CHUNK * MAX_CHUNKS - 1)
/* Leaves room for any headers. */
#define MAX_SUMMED_MTU (MAX_SUMMED - CHUNK)

/*
 * Adds up the outer UDP datagram and its pseudo-header, which gives 0xffff if the checksum is right. Returns zero for
 * a frame that is too long. As a global function this is verified once.
 */
__noinline int tunnel_sum(struct xdp_md *xdp, int ipv6)
{
	void *data = (void *)(long)xdp->data, *end = (void *)(long)xdp->data_end;
	__u32 addresses = ipv6 ? 2 * sizeof(struct in6_addr) : 2 * sizeof(__be32);
	/* The addresses end the IP header, so one run of bytes holds everything but the length and the protocol. */
	void *start = data + ETH_HLEN + ip_header_size(ipv6) - addresses;
	__u64 length = end - start;
	__u32 sum;

	if (length > MAX_SUMMED)
		return 0;
	sum = bpf_htons(length - addresses) + bpf_htons(IPPROTO_UDP);
	for (int i = 0; i < MAX_CHUNKS && start + (i + 1) * CHUNK <= end; i++)
		sum = bpf_csum_diff(NULL, 0, start + i * CHUNK, CHUNK, sum);

	/* Each further bit of the length stands for one piece. */
	UNROLLED
	for (__u32 size = CHUNK / 2; size; size /= 2) {
		void *piece = start + (length & ~(2ULL * size - 1));

		if (!(length & size))
			continue;
		if (piece + size > end)
			return 0;
		if (size >= sizeof(__be32))
			sum = bpf_csum_diff(NULL, 0, piece, size, sum);
		else
			sum = csum_fold(sum) + (size == 2 ? *(__u16 *)piece : *(__u8 *)piece);
	}
	return csum_fold(sum);
}

/* Fills in the checksum of a frame whose outer headers have just been written. */
INLINE void write_tunnel_sum(struct xdp_md *xdp, const struct frame *frame, bool ipv6)
{
	__u16 sum = tunnel_sum(xdp, ipv6);
	struct udphdr *udp = frame->data + ETH_HLEN + ip_header_size(ipv6);

	if ((void *)(udp + 1) <= frame->end)
		udp->check = (__u16)~sum ?: 0xffff;
}
