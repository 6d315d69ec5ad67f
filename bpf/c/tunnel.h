/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The outer headers of VXLAN, Geneve and GRE: reading, remembering and writing them. GRE is only spoken over IPv4. */
#pragma once

#include "parse.h"

#define GENEVE_PORT 6081

/* The first word of each protocol's header, for an Ethernet frame with a network's id and no options. */
#define VXLAN_PLAIN 0x08000000
#define GENEVE_PLAIN ETH_P_TEB
#define GRE_PLAIN (0x20000000 | ETH_P_TEB)

/* What follows the outer IP header in VXLAN and Geneve. */
struct udp_tunnel_header {
	struct udphdr udp;
	__be32 flags;
	__be32 vni;
};

struct gre_header {
	__be32 flags;
	__be32 key;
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
	/* Or GRE's key. */
	__u32 vni;
	__u8 source[16];
	__u8 destination[16];
} ALIGNED(8);

/* What parse_tunnel returns for a frame that is not of a tunnel to or from this node. */
#define NOT_TUNNELLED MISS_unknown_input

INLINE __u32 tunnel_header_size(enum encapsulation encapsulation)
{
	return encapsulation == ENCAP_GRE ? sizeof(struct gre_header) : sizeof(struct udp_tunnel_header);
}

INLINE __u32 tunnel_overhead(enum encapsulation encapsulation, bool ipv6)
{
	return ETH_HLEN + ip_header_size(ipv6) + tunnel_header_size(encapsulation);
}

/* Where the inner frame begins, once parse_tunnel has read the outer headers. */
INLINE __u32 inner_offset(const struct node *node, const struct packet *packet)
{
	return tunnel_overhead(encapsulation_of(&packet->key.input), node->underlay_ipv6);
}

/* Notes the tunnel's kind and VNI, if the sender left nothing in the header that only the slow path handles. */
INLINE enum outcome parse_udp_tunnel(const struct udp_tunnel_header *header, const struct node *node, __u32 length,
				     struct packet *packet, struct tunnel *sent)
{
	__u32 vni = bpf_ntohl(header->vni);
	__be32 plain = bpf_htonl(VXLAN_PLAIN);

	if (LIKELY(bpf_ntohs(header->udp.dest) == node->vxlan_port)) {
		packet->key.input.ifindex = -ENCAP_VXLAN;
	} else if (header->udp.dest == bpf_htons(GENEVE_PORT)) {
		packet->key.input.ifindex = -ENCAP_GENEVE;
		plain = bpf_htonl(GENEVE_PLAIN);
	} else {
		return NOT_TUNNELLED;
	}
	if (header->flags != plain || vni & 0xff)
		return MISS_tunnel_header;
	if (!sent && bpf_ntohs(header->udp.len) != length)
		return MISS_malformed;
	packet->key.input.segment = vni >> 8;
	packet->outer_checksum = header->udp.check;
	if (sent)
		PORTS(sent) = bpf_ntohl(*(const __be32 *)header);
	return HIT;
}

INLINE enum outcome parse_gre(const struct gre_header *header, struct packet *packet)
{
	packet->key.input.ifindex = -ENCAP_GRE;
	if (header->flags != bpf_htonl(GRE_PLAIN))
		return MISS_tunnel_header;
	packet->key.input.segment = bpf_ntohl(header->key);
	return HIT;
}

INLINE bool is_this_nodes(const struct ethhdr *eth, const struct node *node, __u16 protocol, const bool outbound)
{
	return ETHERTYPE(eth) == bpf_htons(protocol) && mac_equal(outbound ? eth->h_source : eth->h_dest, node->local_mac);
}

INLINE enum outcome parse_tunnel4(const struct frame *frame, const struct node *node, struct packet *packet,
				  struct tunnel *sent, const bool with_gre)
{
	const struct iphdr *ip = frame->data + ETH_HLEN;
	const struct udp_tunnel_header *header = (void *)(ip + 1);
	__u32 length = frame->length - ETH_HLEN;
	enum outcome outcome = NOT_TUNNELLED;

	if ((void *)(header + 1) > frame->end || !is_this_nodes(frame->data, node, ETH_P_IP, sent) ||
	    ip_first_byte(ip) != IP_PLAIN || ip_is_fragment(ip) || (sent ? ip->saddr : ip->daddr) != IP(node->local_ip))
		return NOT_TUNNELLED;
	if (ip->protocol == IPPROTO_UDP)
		outcome = parse_udp_tunnel(header, node, length - sizeof(*ip), packet, sent);
	else if (with_gre && ip->protocol == IPPROTO_GRE)
		outcome = parse_gre((const void *)header, packet);
	if (outcome)
		return outcome;
	if (sent) {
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
	return HIT;
}

INLINE enum outcome parse_tunnel6(const struct frame *frame, const struct node *node, struct packet *packet,
				  struct tunnel *sent)
{
	const struct ipv6hdr *ip = frame->data + ETH_HLEN;
	const struct udp_tunnel_header *header = (void *)(ip + 1);
	__u32 length = frame->length - ETH_HLEN - sizeof(*ip);
	enum outcome outcome;

	if ((void *)(header + 1) > frame->end || !is_this_nodes(frame->data, node, ETH_P_IPV6, sent) || ip->version != 6 ||
	    ip->nexthdr != IPPROTO_UDP || !address_equal(sent ? &ip->saddr : &ip->daddr, node->local_ip))
		return NOT_TUNNELLED;
	outcome = parse_udp_tunnel(header, node, length, packet, sent);
	if (outcome)
		return outcome;
	if (sent) {
		if (*(const __be32 *)ip & bpf_htonl(IPV6_FLOW_LABEL))
			return MISS_tunnel_header;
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
	return HIT;
}

/* Parses the outer headers of an untagged frame. It is outbound if sent is given, and they are then copied there. */
INLINE enum outcome parse_tunnel(const struct frame *frame, const struct node *node, struct packet *packet,
				 struct tunnel *sent)
{
	enum outcome outcome = node->underlay_ipv6 ? parse_tunnel6(frame, node, packet, sent) :
						     parse_tunnel4(frame, node, packet, sent, true);

	if (!outcome && sent) {
		macs_copy(sent->destination_mac, frame->data);
		sent->vni = packet->key.input.segment;
	}
	return outcome;
}

/* Decapsulation copies congestion marks inwards. Packets that it would change or drop stay with it. */
INLINE bool ecn_survives(const struct packet *packet)
{
	return !packet->outer_ecn || (packet->outer_ecn != ECN_CE && packet->outer_ecn == packet->ecn);
}

/* Writes the header word by word, so that the checksum needs to load none of them again. */
INLINE void write_outer_ipv4(__be32 *ip, const struct tunnel *tunnel, __u32 tos, const __u8 protocol, __u32 payload)
{
	__be32 first = bpf_htonl(IP_PLAIN << 24 | tos << 16 | (sizeof(struct iphdr) + payload));
	__be32 second = bpf_htonl(IP_DONT_FRAGMENT), third = tunnel->ttl | protocol << 8;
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

INLINE __u32 outer_tos(const struct tunnel *tunnel, const struct packet *packet)
{
	return tunnel->tos | (packet->ecn == ECN_CE ? ECN_ECT0 : packet->ecn);
}

/* Writes the outer headers, and returns the inner Ethernet header, or NULL if the frame has no room for it. */
INLINE struct ethhdr *write_udp_tunnel(const struct frame *frame, const struct tunnel *tunnel, enum encapsulation encapsulation,
				       const struct packet *packet, const bool ipv6)
{
	struct udp_tunnel_header *header = frame->data + ETH_HLEN + ip_header_size(ipv6);
	__u32 tos = outer_tos(tunnel, packet), length = sizeof(*header) + ETH_HLEN + packet->length;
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
		write_outer_ipv4(frame->data + ETH_HLEN, tunnel, tos, IPPROTO_UDP, length);
	}
	*(__be32 *)header = bpf_htonl(PORTS(tunnel));
	/* With a checksum of zero. */
	*(__be32 *)&header->udp.len = bpf_htons(length);
	header->flags = encapsulation == ENCAP_VXLAN ? bpf_htonl(VXLAN_PLAIN) : bpf_htonl(GENEVE_PLAIN);
	header->vni = bpf_htonl(tunnel->vni << 8);
	return inner;
}

/* The same for GRE. */
INLINE struct ethhdr *write_gre(const struct frame *frame, const struct tunnel *tunnel, const struct packet *packet)
{
	struct gre_header *header = frame->data + ETH_HLEN + sizeof(struct iphdr);
	struct ethhdr *inner = (void *)(header + 1);

	if ((void *)(inner + 1) > frame->end)
		return NULL;
	write_ethernet(frame->data, tunnel->destination_mac, ethertype_of(false));
	write_outer_ipv4(frame->data + ETH_HLEN, tunnel, outer_tos(tunnel, packet), IPPROTO_GRE, sizeof(*header) + ETH_HLEN + packet->length);
	header->flags = bpf_htonl(GRE_PLAIN);
	header->key = bpf_htonl(tunnel->vni);
	return inner;
}
