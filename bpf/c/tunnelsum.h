/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The checksum of a tunnel's UDP header. In XDP a frame is in one piece and its inner checksum is finished, so the bytes
 * are added up. In TC that checksum may still be left to a NIC. But once it is right, the inner segment adds up to the
 * negative of its pseudo-header, so the headers alone give the sum.
 */
#pragma once

#include "hash.h"
#include "tunnel.h"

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

/* Says whether the IP packet at offset ends with its frame, and has a checksum over its payload. */
__noinline bool is_summable(struct __sk_buff *skb, __u32 offset, bool ipv6, __u32 protocol)
{
	__be16 length, check = 1;

	if (bpf_skb_load_bytes(skb, offset + (ipv6 ? offsetof(struct ipv6hdr, payload_len) : offsetof(struct iphdr, tot_len)), &length, sizeof(length)))
		return false;
	if (protocol == IPPROTO_UDP)
		bpf_skb_load_bytes(skb, offset + ip_header_size(ipv6) + offsetof(struct udphdr, check), &check, sizeof(check));
	return check && offset + bpf_ntohs(length) + (ipv6 ? sizeof(struct ipv6hdr) : 0) == skb->len;
}

/* Returns what an IP packet adds up to, given that its checksums are right. */
INLINE __u16 sum_of_packet(const struct iphdr *ip)
{
	const struct ipv6hdr *ipv6 = (const void *)ip;

	/* IPv6's addresses and length are in its pseudo-header too. */
	if (ip->version == 6)
		return csum_fold((__u64)*(const __u32 *)ip + (ipv6->nexthdr | ipv6->hop_limit << 8) + (__u16)~bpf_htons(ipv6->nexthdr));
	if (ip->protocol == IPPROTO_ICMP)
		return 0;
	return ~csum_fold((__u64)ip->saddr + ip->daddr + bpf_htons(ip->protocol) + bpf_htons(bpf_ntohs(ip->tot_len) - sizeof(*ip)));
}

INLINE void sum_headers(void *data, const void *end, const bool ipv6)
{
	struct udp_tunnel_header *header = data + ETH_HLEN + ip_header_size(ipv6);
	const struct iphdr *inner = (void *)(header + 1) + ETH_HLEN;
	const __u32 addresses = ipv6 ? 2 * sizeof(struct in6_addr) : 2 * sizeof(__be32);
	const __u32 *words = (void *)header - addresses;
	__u64 sum;

	if ((void *)(inner + 1) > end)
		return;
	sum = bpf_htons(IPPROTO_UDP) + header->udp.len + ETHERTYPE(header + 1) + sum_of_packet(inner);
	/* The addresses end the IP header, and the run of words ends with the inner MACs. */
	FOR_WORDS(i, (addresses + sizeof(*header) + 2 * ETH_ALEN) / sizeof(*words))
		sum += words[i];
	header->udp.check = (__u16)~csum_fold(csum_carry(sum)) ?: 0xffff;
}

/* Fills in the checksum of a summable packet whose headers have just been written. */
__noinline int write_skb_tunnel_sum(struct __sk_buff *skb, bool ipv6)
{
	void *data = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;

	if (ipv6)
		sum_headers(data, end, true);
	else
		sum_headers(data, end, false);
	return 0;
}
