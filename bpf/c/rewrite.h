/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Writing the packet that a plan asks for, once the hook has made room for it. */
#pragma once

#include "cache.h"

INLINE void write_ethernet(struct ethhdr *eth, const void *macs, __u16 protocol)
{
	macs_copy(eth, macs);
	eth->h_proto = bpf_htons(protocol);
}

INLINE void write_tunnel(struct ethhdr *eth, const struct tunnel *tunnel, const struct packet *packet)
{
	struct vxlan_outer *outer = (void *)(eth + 1);
	__u16 length = packet->length + VXLAN_OVERHEAD;

	write_ethernet(eth, tunnel->destination_mac, ETH_P_IP);
	*(__u8 *)&outer->ip = IP_PLAIN;
	outer->ip.tos = tunnel->dscp << 2 | (packet->ecn == ECN_CE ? ECN_ECT0 : packet->ecn);
	outer->ip.tot_len = bpf_htons(length);
	/* Only a packet that may be fragmented needs an id (RFC 6864). */
	outer->ip.id = tunnel->dont_fragment ? 0 : bpf_get_prandom_u32();
	outer->ip.frag_off = tunnel->dont_fragment ? bpf_htons(IP_DONT_FRAGMENT) : 0;
	outer->ip.ttl = tunnel->ttl;
	outer->ip.protocol = IPPROTO_UDP;
	outer->ip.saddr = IP(tunnel->source);
	outer->ip.daddr = IP(tunnel->destination);
	ip_set_checksum(&outer->ip);

	outer->udp.source = bpf_htons(tunnel->source_port);
	outer->udp.dest = bpf_htons(tunnel->destination_port);
	outer->udp.len = bpf_htons(length - sizeof(outer->ip));
	outer->udp.check = 0;
	outer->vxlan.flags = bpf_htonl(VXLAN_FLAGS_VNI);
	outer->vxlan.vni = bpf_htonl(tunnel->vni << 8);
}

/* The number of bytes that the plan puts before the IP header. An skb keeps its VLAN tag apart. */
INLINE __u32 front_of(const struct plan *plan, const bool tag_in_frame)
{
	if (plan->tunnelled)
		return VXLAN_OVERHEAD + ETH_HLEN;
	return tag_in_frame && plan->vlan_tag ? ETH_HLEN + sizeof(struct vlan_tag) : ETH_HLEN;
}

/* Writes those bytes, and returns the IP header after them, which need not lie within the frame. */
INLINE struct iphdr *write_front(const struct frame *frame, const struct plan *plan, struct packet *packet,
				 const bool tag_in_frame)
{
	struct ethhdr *eth = frame->data;

	if (plan->routed)
		macs_copy(packet->key.destination_mac, plan->rewrite.destination_mac);

	if (plan->tunnelled) {
		struct ethhdr *inner = frame->data + VXLAN_OVERHEAD;

		if ((void *)(inner + 1) > frame->end)
			return NULL;
		write_tunnel(eth, &plan->tunnel, packet);
		write_ethernet(inner, packet->key.destination_mac, ETH_P_IP);
		return (void *)(inner + 1);
	}

	struct vlan_tag *tag = (void *)(eth + 1);

	if ((void *)(tag + 1) > frame->end)
		return NULL;
	if (tag_in_frame && plan->vlan_tag) {
		write_ethernet(eth, packet->key.destination_mac, ETH_P_8021Q);
		tag->tci = bpf_htons(plan->vlan_tag);
		tag->protocol = bpf_htons(ETH_P_IP);
		return (void *)(tag + 1);
	}
	write_ethernet(eth, packet->key.destination_mac, ETH_P_IP);
	return (void *)(eth + 1);
}

/*
 * Does a router's work on the IP header, and returns what the new addresses add to the transport checksum. That is
 * zero if they are the old ones.
 */
INLINE __u16 write_routed(struct iphdr *ip, const struct rewrite *rewrite)
{
	__be32 source = IP(rewrite->source), destination = IP(rewrite->destination);
	__u16 difference = 0;

	if (source != ip->saddr || destination != ip->daddr)
		difference = csum_fold((__u64)source + destination + (__u32)~ip->saddr + (__u32)~ip->daddr);
	ip->saddr = source;
	ip->daddr = destination;
	ip->ttl--;
	ip_set_checksum(ip);
	return difference;
}
