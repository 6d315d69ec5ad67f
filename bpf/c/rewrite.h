/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Writing the packet that a plan asks for, once the hook has made room for it. */
#pragma once

#include "cache.h"
#include "meters.h"

/* The number of bytes that the plan puts before the IP header. An skb keeps its VLAN tag apart. */
INLINE __u32 front_of(const struct plan *plan, const bool tag_in_frame)
{
	if (plan->encapsulation)
		return tunnel_overhead(plan->encapsulation, plan->tunnel.ipv6) + ETH_HLEN;
	return tag_in_frame && plan->vlan_tag ? ETH_HLEN + sizeof(struct vlan_tag) : ETH_HLEN;
}

/* Writes those bytes, and returns the IP header after them, which need not lie within the frame. */
INLINE void *write_front(const struct frame *frame, const struct plan *plan, struct packet *packet,
			 const bool tag_in_frame)
{
	__be16 protocol = ethertype_of(packet->key.tuple.ipv6);
	struct ethhdr *eth = frame->data;
	struct vlan_tag *tag = (void *)(eth + 1);

	if (plan->rewrites)
		macs_copy(packet->key.destination_mac, plan->rewrite.destination_mac);

	if (plan->encapsulation) {
		if (plan->encapsulation == ENCAP_GRE)
			eth = write_gre(frame, &plan->tunnel, packet);
		else if (plan->tunnel.ipv6)
			eth = write_udp_tunnel(frame, &plan->tunnel, plan->encapsulation, packet, true);
		else
			eth = write_udp_tunnel(frame, &plan->tunnel, plan->encapsulation, packet, false);
		if (!eth)
			return NULL;
	} else if ((void *)(tag + 1) > frame->end) {
		return NULL;
	} else if (tag_in_frame && plan->vlan_tag) {
		write_ethernet(eth, packet->key.destination_mac, bpf_htons(ETH_P_8021Q));
		tag->tci = bpf_htons(plan->vlan_tag);
		tag->protocol = protocol;
		return tag + 1;
	}
	write_ethernet(eth, packet->key.destination_mac, protocol);
	return eth + 1;
}

/* Marks, routes and meters, and returns what new addresses add to the transport checksum. That is zero for the old ones. */
INLINE __u16 rewrite_ipv4(struct iphdr *ip, const struct plan *plan)
{
	__be32 source = IP(plan->rewrite.ends.source), destination = IP(plan->rewrite.ends.destination);
	__u16 difference = 0;

	/* A router's filter sees a packet after its destination has been translated, and before its source is. */
	if (UNLIKELY(plan->rewrite.crossings))
		count_metered(plan->rewrite.router.slot, plan->rewrite.crossings, ip->saddr, destination, bpf_ntohs(ip->tot_len));
	if (source != ip->saddr || destination != ip->daddr)
		difference = csum_fold((__u64)source + destination + (__u32)~ip->saddr + (__u32)~ip->daddr);
	ip->saddr = source;
	ip->daddr = destination;
	ip->tos = plan->dscp << 2 | (ip->tos & ECN_MASK);
	ip->ttl -= plan->hops;
	ip_set_checksum(ip);
	return difference;
}

/* Translates the ports, and returns what that adds to the transport checksum. That is zero for the old ones. */
INLINE __u16 rewrite_ports(__be32 *ports, const struct plan *plan)
{
	__be32 before = *ports, after = bpf_htonl(PORTS(&plan->rewrite.ends));

	if (LIKELY(before == after))
		return 0;
	*ports = after;
	return csum_fold((__u64)after + (__u32)~before);
}

/* Marks and routes, and returns what that adds to the sum of the header, which has no checksum to make up for it. */
INLINE __u16 rewrite_ipv6(struct ipv6hdr *ip, const struct plan *plan)
{
	__be32 *words = (__be32 *)ip;
	__u64 before = (__u64)(__u32)~words[0] + (__u32)~words[1];

	words[0] = (words[0] & ~bpf_htonl(IPV6_DSCP)) | bpf_htonl(plan->dscp << 22);
	ip->hop_limit -= plan->hops;
	return csum_fold(before + words[0] + words[1]);
}
