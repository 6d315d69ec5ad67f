/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Entry points for TC: the input hooks of the kernel datapath, and the confirming hook of both datapaths. */
#pragma once

#include "confirm.h"
#include "input.h"
#include "rewrite.h"

/* Lets the next filter, and then OVS, have the packet. */
#define TC_PASS TC_ACT_UNSPEC

/* A redirected packet meets the confirming hook too. It is marked in tc_index so that it cannot vouch for itself. */
#define FORWARDED 0x5348

/* The number of bytes of a frame that the parser may read. */
INLINE __u32 headers_size(bool ipv6)
{
	return ETH_HLEN + ip_header_size(ipv6) + sizeof(struct tcphdr);
}

INLINE struct frame frame_of_skb(const struct __sk_buff *skb)
{
	return (struct frame){
		.data = (void *)(long)READ_ONCE(skb->data),
		.end = (void *)(long)READ_ONCE(skb->data_end),
		.length = skb->len,
		.gso_size = skb->gso_size,
	};
}

/* Parses the frame at offset, first moving its headers to where they can be read if the driver did not. */
INLINE enum outcome parse_skb(struct __sk_buff *skb, __u32 offset, struct packet *packet)
{
	struct frame frame = frame_of_skb(skb);

	if (frame.end - frame.data < frame.length) {
		const struct ethhdr *eth = frame.data + offset;
		bool ipv4 = (void *)(eth + 1) <= frame.end && eth->h_proto == bpf_htons(ETH_P_IP);
		__u32 needed = MIN(frame.length, offset + headers_size(!ipv4));

		if (frame.end - frame.data < needed)
			bpf_skb_pull_data(skb, needed);
		frame = frame_of_skb(skb);
	}
	return parse_frame(&frame, offset, packet);
}

/* Parses a frame on a port or on a physical network's NIC. */
INLINE enum outcome parse_plain(struct __sk_buff *skb, struct packet *packet)
{
	packet->key.input.ifindex = skb->ifindex;
	if (skb->vlan_present) {
		if (skb->vlan_proto != bpf_htons(ETH_P_8021Q) || !(skb->vlan_tci & VLAN_ID_MASK))
			return MISS_vlan_tag;
		packet->key.input.segment = skb->vlan_tci;
	}
	return parse_skb(skb, 0, packet);
}

/* Resizing is the only step that can fail, so it comes first and a refused packet is left as it was. */
INLINE bool resize_skb(struct __sk_buff *skb, const struct plan *plan, const struct packet *packet)
{
	__s32 change = front_of(plan, false) - packet->front;
	__u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO;

	if (!change)
		return true;
	if (plan->tunnelled)
		flags |= (plan->tunnel.ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4) |
			 BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH | BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN);
	return !bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_MAC, flags);
}

INLINE bool rewrite_skb(struct __sk_buff *skb, const struct plan *plan, struct packet *packet)
{
	struct frame frame = frame_of_skb(skb);
	void *ip = write_front(&frame, plan, packet, false);
	__u32 transport;
	__u16 difference;

	/* The parser has seen these bytes; the checks are for the verifier. */
	if (!ip || ip + sizeof(struct iphdr) > frame.end)
		return false;
	if (!plan->rewrites)
		return true;
	if (packet->key.tuple.ipv6) {
		/* Keeps up the sum that a NIC may have taken of the whole packet. */
		bpf_csum_update(skb, rewrite_ipv6(ip, plan));
		return true;
	}

	difference = rewrite_ipv4(ip, plan);
	transport = front_of(plan, false) + sizeof(struct iphdr);
	/* Only the helper knows whether the field holds a checksum or a seed for the NIC. */
	if (difference && packet->key.tuple.protocol == IPPROTO_TCP)
		bpf_l4_csum_replace(skb, transport + offsetof(struct tcphdr, check), 0, difference, BPF_F_PSEUDO_HDR);
	else if (difference)
		bpf_l4_csum_replace(skb, transport + offsetof(struct udphdr, check), 0, difference,
				    BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0);
	return true;
}

INLINE int forward_skb(struct __sk_buff *skb, const struct plan *plan, struct packet *packet)
{
	if (skb->vlan_present)
		bpf_skb_vlan_pop(skb);
	if ((plan->rewrites || plan->tunnelled || packet->front != ETH_HLEN) && !rewrite_skb(skb, plan, packet))
		return TC_ACT_SHOT;
	if (plan->vlan_tag)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), plan->vlan_tag);

	skb->tc_index = FORWARDED;
	return bpf_redirect(plan->ifindex, 0);
}

/* Forwards a packet from a port, a physical network or the tunnel device, or leaves it to OVS. */
INLINE int input_skb(struct __sk_buff *skb, const struct node *node, struct packet *packet, enum outcome outcome,
		     const bool from_tunnel)
{
	if (!outcome) {
		struct flow *flow;
		struct plan plan;

		outcome = look_up(node, packet, &flow, &plan);
		if (from_tunnel && flow && flow->in_stack)
			flow->in_stack = false;
		if (!outcome) {
			if (resize_skb(skb, &plan, packet)) {
				count_hit(flow, &plan, packet);
				return forward_skb(skb, &plan, packet);
			}
			outcome = MISS_no_headroom;
		}
	}
	miss(node, packet, outcome);
	return TC_PASS;
}

/* On ports, and on the NICs of physical networks. */
SEC("tc")
int shunt_port(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct packet packet = {};

	if (!node)
		return TC_PASS;
	return input_skb(skb, node, &packet, switched_on() ? parse_plain(skb, &packet) : MISS_switched_off, false);
}

/*
 * On the uplink, a short cut for VXLAN packets that have a lease. All others go up the IP stack to shunt_tunnel,
 * which counts and predicts them. So do those with a checksum to verify, and GSO packets: TCP loses segments if
 * bpf_skb_adjust_room strips their header.
 */
INLINE int input_vxlan(struct __sk_buff *skb, const struct node *node, struct packet *packet)
{
	struct flow *flow;
	struct plan plan;

	if (!switched_on() || packet->outer_checksum || parse_skb(skb, vxlan_overhead(node->underlay_ipv6), packet))
		return TC_PASS;
	if (!look_up(node, packet, &flow, &plan) && !skb->gso_size && !flow->in_stack && ecn_survives(packet) &&
	    resize_skb(skb, &plan, packet)) {
		count_hit(flow, &plan, packet);
		return forward_skb(skb, &plan, packet);
	}
	if (flow)
		flow->in_stack = true;
	return TC_PASS;
}

SEC("tc")
int shunt_uplink(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};
	enum outcome outcome;

	if (!node)
		return TC_PASS;
	outcome = skb->vlan_present ? NOT_VXLAN : parse_vxlan(&frame, node, &packet, NULL);
	if (!outcome)
		return input_vxlan(skb, node, &packet);
	if (outcome != NOT_VXLAN || !node->uplink_shared)
		return TC_PASS;
	return input_skb(skb, node, &packet, switched_on() ? parse_plain(skb, &packet) : MISS_switched_off, false);
}

INLINE enum outcome parse_tunnel_key(struct __sk_buff *skb, const struct node *node, struct place *input)
{
	__u64 flags = node->underlay_ipv6 ? BPF_F_TUNINFO_IPV6 : 0;
	struct bpf_tunnel_key key = {};
	bool has_local = !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), flags);

	/* Kernels before 6.0 know only a shorter key, without the local address. */
	if (!has_local && bpf_skb_get_tunnel_key(skb, &key, offsetof(struct bpf_tunnel_key, local_ipv4), flags))
		return MISS_unknown_input;
	if (!flags) {
		key.local_ipv4 = bpf_htonl(key.local_ipv4);
		key.remote_ipv4 = bpf_htonl(key.remote_ipv4);
	}
	UNROLLED
	for (int i = 0; i < 4; i++) {
		if (has_local && key.local_ipv6[i] != ((const __u32 *)node->local_ip)[i])
			return MISS_unknown_input;
		((__u32 *)input->peer)[i] = key.remote_ipv6[i];
	}
	input->segment = key.tunnel_id;
	return (key.tunnel_tos & ECN_MASK) == ECN_CE ? MISS_tunnel_header : HIT;
}

INLINE enum outcome parse_decapsulated(struct __sk_buff *skb, const struct node *node, struct packet *packet)
{
	struct place input = {};
	enum outcome outcome = parse_tunnel_key(skb, node, &input);

	if (outcome)
		return outcome;
	if (skb->vlan_present)
		return MISS_vlan_tag;
	packet->key.input = input;
	return parse_skb(skb, 0, packet);
}

/* On OVS's VXLAN device, where the kernel has checked and removed the outer headers. */
SEC("tc")
int shunt_tunnel(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct packet packet = {};

	if (!node)
		return TC_PASS;
	return input_skb(skb, node, &packet,
			 switched_on() ? parse_decapsulated(skb, node, &packet) : MISS_switched_off, true);
}

INLINE enum outcome parse_sent(struct __sk_buff *skb, const struct node *node, struct packet *packet,
			       struct plan *plan)
{
	enum outcome outcome;

	if (skb->ifindex == node->uplink) {
		struct frame frame = frame_of_skb(skb);

		outcome = skb->vlan_present ? NOT_VXLAN : parse_vxlan(&frame, node, packet, &plan->tunnel);
		if (outcome != NOT_VXLAN) {
			plan->tunnelled = true;
			plan->tunnel_checksum = packet->outer_checksum;
			if (plan->tunnel_checksum && !node->sums_tunnels)
				return MISS_tunnel_header;
			return outcome ?: parse_skb(skb, vxlan_overhead(node->underlay_ipv6), packet);
		}
		if (!node->uplink_shared)
			return MISS_unknown_input;
	}
	outcome = parse_plain(skb, packet);
	plan->vlan_tag = packet->key.input.segment;
	return outcome;
}

/* At the egress of every device that has an input hook, the tunnel device apart. */
SEC("tc")
int shunt_confirm(struct __sk_buff *skb)
{
	if (skb->tc_index == FORWARDED) {
		skb->tc_index = 0;
		return TC_PASS;
	}

	const struct node *node = this_node();
	struct plan plan = { .ifindex = skb->ifindex };
	struct packet packet = {};

	if (node && switched_on() && !parse_sent(skb, node, &packet, &plan) && !is_tcp_control(&packet))
		confirm(node, &packet, &plan);
	return TC_PASS;
}
