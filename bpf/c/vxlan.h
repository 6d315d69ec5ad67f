/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* VXLAN's outer headers, over either version of IP: reading, remembering and writing them. */
#pragma once

#include "parse.h"

#define VXLAN_FLAGS_VNI 0x08000000

/* What follows the outer IP header. */
struct vxlan_header {
	struct udphdr udp;
	__be32 flags;
	__be32 vni;
};

/* The outer headers that the slow path wrote. */
struct tunnel {
	__u8 destination_mac[6];
	__u8 source_mac[6];
	__u8 tos;
	__u8 ttl;
	bool dont_fragment;
	bool ipv6;
	__u16 destination_port;
	__u16 source_port;
	__u32 vni;
	__u8 source[16];
	__u8 destination[16];
} ALIGNED(8);

/* What parse_vxlan returns for a frame that is not VXLAN to or from this node. */
#define NOT_VXLAN MISS_unknown_input

INLINE __u32 vxlan_overhead(bool ipv6)
{
	return ETH_HLEN + ip_header_size(ipv6) + sizeof(struct vxlan_header);
}

/* Notes the peer and the VNI, if the sender left nothing in the header that only the slow path handles. */
INLINE enum outcome parse_vxlan_header(const struct vxlan_header *header, __u32 length, struct packet *packet,
				       struct tunnel *sent)
{
	__u32 vni = bpf_ntohl(header->vni);

	if (header->flags != bpf_htonl(VXLAN_FLAGS_VNI) || vni & 0xff)
		return MISS_tunnel_header;
	if (!sent && bpf_ntohs(header->udp.len) != length)
		return MISS_malformed;
	packet->key.input.segment = vni >> 8;
	packet->outer_checksum = header->udp.check;
	if (sent) {
		sent->vni = vni >> 8;
		PORTS(sent) = bpf_ntohl(*(const __be32 *)header);
	}
	return HIT;
}

INLINE bool is_vxlan_frame(const struct ethhdr *eth, const struct vxlan_header *header, const struct node *node,
			   __u16 protocol, const bool outbound)
{
	return ETHERTYPE(eth) == bpf_htons(protocol) && bpf_ntohs(header->udp.dest) == node->vxlan_port &&
	       mac_equal(outbound ? eth->h_source : eth->h_dest, node->local_mac);
}

INLINE enum outcome parse_vxlan4(const struct frame *frame, const struct node *node, struct packet *packet,
				 struct tunnel *sent)
{
	const struct iphdr *ip = frame->data + ETH_HLEN;
	const struct vxlan_header *header = (void *)(ip + 1);
	__u32 length = frame->length - ETH_HLEN;

	if ((void *)(header + 1) > frame->end || !is_vxlan_frame(frame->data, header, node, ETH_P_IP, sent) ||
	    ip_first_byte(ip) != IP_PLAIN || ip->protocol != IPPROTO_UDP || ip_is_fragment(ip) ||
	    (sent ? ip->saddr : ip->daddr) != IP(node->local_ip))
		return NOT_VXLAN;
	if (sent) {
		macs_copy(sent->destination_mac, frame->data);
		IP(sent->source) = ip->saddr;
		IP(sent->destination) = ip->daddr;
		sent->tos = ip->tos & ~ECN_MASK;
		sent->ttl = ip->ttl;
		sent->dont_fragment = ip->frag_off;
	} else if (bpf_ntohs(ip->tot_len) != length || !ip_intact(ip)) {
		return MISS_malformed;
	}
	WORD(packet->key.input.peer, 0) = sent ? ip->daddr : ip->saddr;
	packet->outer_ecn = ip->tos & ECN_MASK;
	return parse_vxlan_header(header, length - sizeof(*ip), packet, sent);
}

INLINE enum outcome parse_vxlan6(const struct frame *frame, const struct node *node, struct packet *packet,
				 struct tunnel *sent)
{
	const struct ipv6hdr *ip = frame->data + ETH_HLEN;
	const struct vxlan_header *header = (void *)(ip + 1);
	__u32 length = frame->length - ETH_HLEN - sizeof(*ip);

	if ((void *)(header + 1) > frame->end || !is_vxlan_frame(frame->data, header, node, ETH_P_IPV6, sent) ||
	    ip->version != 6 || ip->nexthdr != IPPROTO_UDP ||
	    !address_equal(sent ? &ip->saddr : &ip->daddr, node->local_ip))
		return NOT_VXLAN;
	if (sent) {
		if (*(const __be32 *)ip & bpf_htonl(IPV6_FLOW_LABEL))
			return MISS_tunnel_header;
		macs_copy(sent->destination_mac, frame->data);
		address_copy(sent->source, &ip->saddr);
		address_copy(sent->destination, &ip->daddr);
		sent->tos = ipv6_traffic_class(ip) & ~ECN_MASK;
		sent->ttl = ip->hop_limit;
		sent->ipv6 = true;
	} else if (bpf_ntohs(ip->payload_len) != length) {
		return MISS_malformed;
	}
	address_copy(packet->key.input.peer, sent ? &ip->daddr : &ip->saddr);
	packet->outer_ecn = ipv6_traffic_class(ip) & ECN_MASK;
	return parse_vxlan_header(header, length, packet, sent);
}

/* Parses the outer headers of an untagged frame. It is outbound if sent is given, and they are then copied there. */
INLINE enum outcome parse_vxlan(const struct frame *frame, const struct node *node, struct packet *packet,
				struct tunnel *sent)
{
	return node->underlay_ipv6 ? parse_vxlan6(frame, node, packet, sent) : parse_vxlan4(frame, node, packet, sent);
}

/* Decapsulation copies congestion marks inwards. Packets that it would change or drop stay with it. */
INLINE bool ecn_survives(const struct packet *packet)
{
	return !packet->outer_ecn || (packet->outer_ecn != ECN_CE && packet->outer_ecn == packet->ecn);
}

/* Writes the header word by word, so that the checksum needs to load none of them again. */
INLINE void write_outer_ipv4(__be32 *ip, const struct tunnel *tunnel, __u32 tos, __u32 payload)
{
	__be32 first = bpf_htonl(IP_PLAIN << 24 | tos << 16 | (sizeof(struct iphdr) + payload));
	__be32 second = bpf_htonl(IP_DONT_FRAGMENT), third = tunnel->ttl | IPPROTO_UDP << 8;
	__be32 source = IP(tunnel->source), destination = IP(tunnel->destination);

	/* Only a packet that may be fragmented needs an id (RFC 6864). */
	if (UNLIKELY(!tunnel->dont_fragment))
		second = (__u16)bpf_get_prandom_u32();
	ip[0] = first;
	ip[1] = second;
	ip[2] = third | (__u32)~csum_fold((__u64)first + second + third + source + destination) << 16;
	ip[3] = source;
	ip[4] = destination;
}

/* Writes the outer headers, and returns the inner Ethernet header, or NULL if the frame has no room for it. */
INLINE struct ethhdr *write_tunnel(const struct frame *frame, const struct tunnel *tunnel, const struct packet *packet,
				   const bool ipv6)
{
	struct vxlan_header *header = frame->data + ETH_HLEN + ip_header_size(ipv6);
	__u32 tos = tunnel->tos | (packet->ecn == ECN_CE ? ECN_ECT0 : packet->ecn);
	__u32 length = sizeof(*header) + ETH_HLEN + packet->length;
	struct ethhdr *inner = (void *)(header + 1);

	if ((void *)(inner + 1) > frame->end)
		return NULL;
	write_ethernet(frame->data, tunnel->destination_mac, ethertype_of(ipv6));
	if (ipv6) {
		struct ipv6hdr *ip = frame->data + ETH_HLEN;

		*(__be32 *)ip = bpf_htonl(6 << 28 | tos << 20);
		ip->payload_len = bpf_htons(length);
		ip->nexthdr = IPPROTO_UDP;
		ip->hop_limit = tunnel->ttl;
		address_copy(&ip->saddr, tunnel->source);
		address_copy(&ip->daddr, tunnel->destination);
	} else {
		write_outer_ipv4(frame->data + ETH_HLEN, tunnel, tos, length);
	}
	*(__be32 *)header = bpf_htonl(PORTS(tunnel));
	/* With a checksum of zero. */
	*(__be32 *)&header->udp.len = bpf_htons(length);
	header->flags = bpf_htonl(VXLAN_FLAGS_VNI);
	header->vni = bpf_htonl(tunnel->vni << 8);
	return inner;
}
