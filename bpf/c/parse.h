/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Reading a frame. Whatever the parser objects to is left to the slow path. */
#pragma once

#include "counters.h"
#include "switch.h"

struct vlan_tag {
	__be16 tci;
	__be16 protocol;
};

struct vxlan_header {
	__be32 flags;
	__be32 vni;
};

/* What follows the outer Ethernet header. */
struct vxlan_outer {
	struct iphdr ip;
	struct udphdr udp;
	struct vxlan_header vxlan;
};

#define VXLAN_OVERHEAD (ETH_HLEN + sizeof(struct vxlan_outer))
#define VXLAN_FLAGS_VNI 0x08000000
#define IP_PLAIN 0x45 /* version 4, no options */
#define IP_DONT_FRAGMENT 0x4000
#define ECN_MASK 3
#define ECN_ECT0 2
#define ECN_CE 3

enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10 };

struct tuple {
	__u8 source[4];
	__u8 destination[4];
	__u16 source_port;
	__u16 destination_port;
	__u8 protocol;
	__u8 dscp;
	__u16 zero;
} ALIGNED(8);

/* The input and both MACs are part of the key, so equal addresses on two networks are two flows. */
struct flow_key {
	struct place input;
	__u8 destination_mac[6];
	__u8 source_mac[6];
	struct tuple tuple;
};

struct packet {
	struct flow_key key;
	/* The TCP sequence number or the UDP length. With the IP id, it tells one packet of a flow from the next. */
	__u32 stamp;
	/* From the IP header to the end of the frame. */
	__u32 length;
	/* The largest IP packet that this one becomes on a wire. */
	__u32 wire_size;
	__u16 id;
	/* The number of bytes before the IP header. */
	__u8 front;
	__u8 ttl;
	__u8 ecn;
	__u8 tcp_flags;
};

/* A frame as either kind of hook sees it. */
struct frame {
	void *data;
	void *end;
	/* An skb may be longer than the part between data and end. */
	__u32 length;
	__u32 gso_size;
};

INLINE __u8 ip_first_byte(const struct iphdr *ip)
{
	return *(const __u8 *)ip;
}

INLINE bool ip_is_fragment(const struct iphdr *ip)
{
	return ip->frag_off & ~bpf_htons(IP_DONT_FRAGMENT);
}

/* Returns the outer headers of an untagged VXLAN packet to or from this node, or NULL for any other frame. */
INLINE const struct vxlan_outer *vxlan_of(const struct frame *frame, const struct node *node, const bool inbound)
{
	const struct ethhdr *eth = frame->data;
	const struct vxlan_outer *outer = (void *)(eth + 1);

	if ((void *)(outer + 1) > frame->end || eth->h_proto != bpf_htons(ETH_P_IP))
		return NULL;
	if (ip_first_byte(&outer->ip) != IP_PLAIN || outer->ip.protocol != IPPROTO_UDP || ip_is_fragment(&outer->ip))
		return NULL;
	if (outer->udp.dest != bpf_htons(node->vxlan_port))
		return NULL;
	if ((inbound ? outer->ip.daddr : outer->ip.saddr) != IP(node->local_ip))
		return NULL;
	return mac_equal(inbound ? eth->h_dest : eth->h_source, node->local_mac) ? outer : NULL;
}

/* Takes the peer and the VNI from outer, if its sender left nothing in it that only the slow path handles. */
INLINE enum outcome parse_vxlan(const struct frame *frame, const struct vxlan_outer *outer, const bool inbound,
				struct packet *packet)
{
	__u32 length = frame->length - ETH_HLEN, vni = bpf_ntohl(outer->vxlan.vni);

	if (outer->udp.check || outer->vxlan.flags != bpf_htonl(VXLAN_FLAGS_VNI) || vni & 0xff)
		return MISS_tunnel_header;
	if (inbound && (bpf_ntohs(outer->ip.tot_len) != length || !ip_intact(&outer->ip) ||
			bpf_ntohs(outer->udp.len) != length - sizeof(outer->ip)))
		return MISS_malformed;
	packet->key.input.segment = vni >> 8;
	IP(packet->key.input.peer) = inbound ? outer->ip.saddr : outer->ip.daddr;
	return HIT;
}

/* Decapsulation copies congestion marks inwards. Packets that it would change or drop stay with it. */
INLINE bool ecn_survives(__u8 outer_tos, const struct packet *packet)
{
	__u8 outer = outer_tos & ECN_MASK;

	return !outer || (outer != ECN_CE && outer == packet->ecn);
}

INLINE enum outcome parse_transport(const struct frame *frame, const struct iphdr *ip, struct packet *packet)
{
	__u32 length = bpf_ntohs(ip->tot_len) - sizeof(*ip), header_length;
	const struct udphdr *udp = (void *)(ip + 1);
	const struct tcphdr *tcp = (void *)(ip + 1);

	if (ip->protocol == IPPROTO_UDP) {
		header_length = sizeof(*udp);
		if ((void *)(udp + 1) > frame->end || bpf_ntohs(udp->len) != length)
			return MISS_malformed;
		packet->stamp = length;
	} else if (ip->protocol == IPPROTO_TCP) {
		if ((void *)(tcp + 1) > frame->end || tcp->doff < sizeof(*tcp) / 4)
			return MISS_malformed;
		header_length = tcp->doff * 4;
		packet->stamp = tcp->seq;
		packet->tcp_flags = ((const __u8 *)tcp)[13];
	} else {
		return MISS_protocol;
	}
	if (header_length > length)
		return MISS_malformed;

	packet->key.tuple.source_port = bpf_ntohs(udp->source);
	packet->key.tuple.destination_port = bpf_ntohs(udp->dest);
	packet->wire_size = frame->gso_size ? sizeof(*ip) + header_length + frame->gso_size : packet->length;
	return HIT;
}

INLINE enum outcome parse_ip(const struct frame *frame, const struct iphdr *ip, struct packet *packet)
{
	struct tuple *tuple = &packet->key.tuple;
	__u32 length;

	if ((void *)(ip + 1) > frame->end)
		return MISS_malformed;
	if (ip_first_byte(ip) != IP_PLAIN)
		return ip->version == 4 && ip->ihl > 5 ? MISS_ip_options : MISS_malformed;
	if (ip_is_fragment(ip))
		return MISS_fragment;

	/* Only a frame of Ethernet's minimum size may be longer than its packet. */
	length = bpf_ntohs(ip->tot_len);
	if (length != packet->length &&
	    (length > packet->length || length < sizeof(*ip) || packet->length > ETH_ZLEN - ETH_HLEN))
		return MISS_malformed;
	if (!ip_intact(ip))
		return MISS_malformed;

	IP(tuple->source) = ip->saddr;
	IP(tuple->destination) = ip->daddr;
	tuple->protocol = ip->protocol;
	tuple->dscp = ip->tos >> 2;
	packet->ecn = ip->tos & ECN_MASK;
	packet->ttl = ip->ttl;
	packet->id = ip->id;
	return parse_transport(frame, ip, packet);
}

/*
 * Parses the Ethernet frame that starts offset bytes in. The caller has set the input as far as it knows it. The
 * MACs are valid whenever the frame has them; the tuple only on success.
 */
INLINE enum outcome parse_frame(const struct frame *frame, const __u32 offset, struct packet *packet)
{
	const struct ethhdr *eth = frame->data + offset;
	const struct vlan_tag *tag = (void *)(eth + 1);
	struct place *input = &packet->key.input;
	__u32 front = offset + ETH_HLEN;
	__be16 protocol;

	if ((void *)(tag + 1) > frame->end)
		return MISS_malformed;
	macs_copy(packet->key.destination_mac, eth);

	protocol = *(const __be16 *)((const void *)eth + offsetof(struct ethhdr, h_proto)); /* Not byte by byte. */
	if (protocol == bpf_htons(ETH_P_8021Q)) {
		if (offset || !input->ifindex || input->segment || !(bpf_ntohs(tag->tci) & VLAN_ID_MASK))
			return MISS_vlan_tag;
		input->segment = bpf_ntohs(tag->tci);
		protocol = tag->protocol;
		front += sizeof(*tag);
	}
	if (protocol != bpf_htons(ETH_P_IP))
		return MISS_not_ipv4;
	if (mac_is_group(packet->key.destination_mac))
		return MISS_multicast;

	packet->front = front;
	packet->length = frame->length - front;
	return parse_ip(frame, frame->data + front, packet);
}

/* Conntrack has to see these segments, and they say nothing about the ones that follow. */
INLINE bool is_tcp_control(const struct packet *packet)
{
	return packet->key.tuple.protocol == IPPROTO_TCP &&
	       (packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK)) != TCP_ACK;
}
