/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Reading a frame. Whatever the parser objects to is left to the slow path. */
#pragma once

#include "counters.h"
#include "switch.h"

struct vlan_tag {
	__be16 tci;
	__be16 protocol;
};

#define IP_PLAIN 0x45 /* version 4, no options */
#define IP_DONT_FRAGMENT 0x4000
#define IPV6_DSCP 0x0fc00000
#define IPV6_FLOW_LABEL 0x000fffff
#define ECN_MASK 3
#define ECN_ECT0 2
#define ECN_CE 3

enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10, TCP_URG = 0x20 };

enum { ICMP_ECHO_REPLY = 0, ICMP_ECHO_REQUEST = 8, ICMP6_ECHO_REQUEST = 128, ICMP6_ECHO_REPLY = 129 };

struct echo {
	__u8 type;
	__u8 code;
	__sum16 check;
	__be16 id;
	__be16 sequence;
};

/* An ICMP echo has its identifier for a source port, and its type for a destination port. */
struct tuple {
	__u8 source[16];
	__u8 destination[16];
	/* In this order, one swap brings both ports from the wire. */
	__u16 destination_port;
	__u16 source_port;
	__u8 protocol;
	__u8 dscp;
	bool ipv6;
	__u8 zero;
} ALIGNED(8);

#define PORTS(tuple) (*(__u32 *)&(tuple)->destination_port)

INLINE bool has_ports(const struct tuple *tuple)
{
	return tuple->protocol == IPPROTO_TCP || tuple->protocol == IPPROTO_UDP;
}

/* The input and both MACs are part of the key, so equal addresses on two networks are two flows. */
struct flow_key {
	struct place input;
	__u8 destination_mac[6];
	__u8 source_mac[6];
	__u32 zero;
	struct tuple tuple;
};

struct packet {
	struct flow_key key;
	/* The sequence number of TCP or an echo, or the UDP length. With the IP id, it tells one packet of a flow from the next. */
	__u32 stamp;
	/* These three are for TCP. */
	__be32 ack;
	__be16 window;
	__u16 payload;
	/* From the IP header to the end of the frame. */
	__u32 length;
	/* The largest IP packet that this one becomes on a wire. */
	__u32 wire_size;
	/* IPv6 has none, and the end of its flow label stands in. */
	__u16 id;
	/* The number of bytes before the IP header. */
	__u8 front;
	__u8 ttl;
	__u8 ecn;
	__u8 outer_ecn;
	bool outer_checksum;
	bool segmented;
	__u8 tcp_flags;
	/* It takes the slow path with a hint. */
	bool hinted;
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

INLINE __u8 ipv6_traffic_class(const struct ipv6hdr *ip)
{
	return bpf_ntohs(*(const __be16 *)ip) >> 4;
}

INLINE __u32 ip_header_size(bool ipv6)
{
	return ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

INLINE __u8 icmp_of(bool ipv6)
{
	return ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
}

INLINE enum outcome parse_echo(const struct frame *frame, const struct echo *echo, __u32 length, const bool ipv6, struct packet *packet)
{
	if ((void *)(echo + 1) > frame->end || length < sizeof(*echo) || frame->gso_size)
		return MISS_malformed;
	if (echo->code || (echo->type != (ipv6 ? ICMP6_ECHO_REQUEST : ICMP_ECHO_REQUEST) && echo->type != (ipv6 ? ICMP6_ECHO_REPLY : ICMP_ECHO_REPLY)))
		return MISS_protocol;
	PORTS(&packet->key.tuple) = bpf_ntohs(echo->id) << 16 | echo->type;
	packet->stamp = echo->sequence;
	packet->wire_size = packet->length;
	return HIT;
}

/* Parses the length bytes that follow an IP header of ip_size bytes. */
INLINE enum outcome parse_transport(const struct frame *frame, const void *ip, const __u32 ip_size, __u8 protocol,
				    __u32 length, struct packet *packet)
{
	const struct udphdr *udp = ip + ip_size;
	const struct tcphdr *tcp = ip + ip_size;
	__u32 header_length;

	packet->key.tuple.protocol = protocol;
	if (protocol == IPPROTO_UDP) {
		header_length = sizeof(*udp);
		if ((void *)(udp + 1) > frame->end || bpf_ntohs(udp->len) != length)
			return MISS_malformed;
		packet->stamp = length;
	} else if (protocol == IPPROTO_TCP) {
		if ((void *)(tcp + 1) > frame->end || tcp->doff < sizeof(*tcp) / 4)
			return MISS_malformed;
		header_length = tcp->doff * 4;
		packet->stamp = tcp->seq;
		packet->ack = tcp->ack_seq;
		packet->window = tcp->window;
		packet->payload = length - header_length;
		packet->tcp_flags = ((const __u8 *)tcp)[13];
	} else {
		const bool ipv6 = ip_size == sizeof(struct ipv6hdr);

		return protocol == icmp_of(ipv6) ? parse_echo(frame, ip + ip_size, length, ipv6, packet) : MISS_protocol;
	}
	if (header_length > length)
		return MISS_malformed;

	PORTS(&packet->key.tuple) = bpf_ntohl(*(const __be32 *)udp);
	packet->segmented = frame->gso_size;
	packet->wire_size = frame->gso_size ? ip_size + header_length + frame->gso_size : packet->length;
	return HIT;
}

INLINE enum outcome parse_ipv4(const struct frame *frame, const struct iphdr *ip, struct packet *packet)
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

	/* Whole words, because the processor cannot pass a narrow store on to the wide load that hashes it. */
	WORD(tuple->source, 0) = ip->saddr;
	WORD(tuple->destination, 0) = ip->daddr;
	tuple->dscp = ip->tos >> 2;
	packet->ecn = ip->tos & ECN_MASK;
	packet->ttl = ip->ttl;
	packet->id = ip->id;
	return parse_transport(frame, ip, sizeof(*ip), ip->protocol, length - sizeof(*ip), packet);
}

INLINE enum outcome parse_ipv6(const struct frame *frame, const struct ipv6hdr *ip, struct packet *packet)
{
	struct tuple *tuple = &packet->key.tuple;

	if ((void *)(ip + 1) > frame->end || ip->version != 6 ||
	    bpf_ntohs(ip->payload_len) + sizeof(*ip) != packet->length)
		return MISS_malformed;
	if (ip->nexthdr == IPPROTO_FRAGMENT)
		return MISS_fragment;
	if (ip->nexthdr == IPPROTO_HOPOPTS || ip->nexthdr == IPPROTO_ROUTING || ip->nexthdr == IPPROTO_DSTOPTS)
		return MISS_ip_options;

	tuple->ipv6 = true;
	address_copy(tuple->source, &ip->saddr);
	address_copy(tuple->destination, &ip->daddr);
	tuple->dscp = ipv6_traffic_class(ip) >> 2;
	packet->ecn = ipv6_traffic_class(ip) & ECN_MASK;
	packet->ttl = ip->hop_limit;
	packet->id = ((const __u16 *)ip)[1];
	return parse_transport(frame, ip, sizeof(*ip), ip->nexthdr, bpf_ntohs(ip->payload_len), packet);
}

/*
 * Parses the Ethernet frame that starts offset bytes in. The caller has set the input as far as it knows it. The
 * MACs are valid whenever the frame has them; the tuple only on success.
 */
INLINE enum outcome parse_frame(const struct frame *frame, __u32 offset, struct packet *packet)
{
	const struct ethhdr *eth = frame->data + offset;
	const struct vlan_tag *tag = (void *)(eth + 1);
	struct place *input = &packet->key.input;
	__u32 front = offset + ETH_HLEN;
	__be16 protocol;

	if ((void *)(tag + 1) > frame->end)
		return MISS_malformed;
	macs_copy(packet->key.destination_mac, eth);

	protocol = ETHERTYPE(eth);
	if (protocol == bpf_htons(ETH_P_8021Q)) {
		if (offset || is_tunnel(input) || input->segment || !(bpf_ntohs(tag->tci) & VLAN_ID_MASK))
			return MISS_vlan_tag;
		input->segment = bpf_ntohs(tag->tci);
		protocol = tag->protocol;
		front += sizeof(*tag);
	}
	if (protocol != bpf_htons(ETH_P_IP) && protocol != bpf_htons(ETH_P_IPV6))
		return MISS_not_ip;
	if (mac_is_group(packet->key.destination_mac))
		return MISS_multicast;

	packet->front = front;
	packet->length = frame->length - front;
	if (protocol == bpf_htons(ETH_P_IP))
		return parse_ipv4(frame, frame->data + front, packet);
	return parse_ipv6(frame, frame->data + front, packet);
}

/* Conntrack has to see these segments, and they say nothing about the ones that follow. */
INLINE bool is_tcp_control(const struct packet *packet)
{
	return packet->key.tuple.protocol == IPPROTO_TCP &&
	       (packet->tcp_flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK)) != TCP_ACK;
}
