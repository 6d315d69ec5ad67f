/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Entry points for TC: the input hooks of the kernel datapath, and the confirming hook of both datapaths. */
#pragma once

#include "confirm.h"
#include "input.h"
#include "rewrite.h"

/* Lets the next filter, and then OVS, have the packet. */
#define TC_PASS TC_ACT_UNSPEC

/*
 * The tc_index of a packet that has no note, and that the confirming hook need not look at. A redirected one meets
 * that hook too, and must not vouch for itself.
 */
#define UNNOTED 0x5348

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

INLINE enum outcome take_input(const struct __sk_buff *skb, struct place *input)
{
	input->ifindex = skb->ifindex;
	if (LIKELY(!skb->vlan_present))
		return HIT;
	if (skb->vlan_proto != bpf_htons(ETH_P_8021Q) || !(skb->vlan_tci & VLAN_ID_MASK))
		return MISS_vlan_tag;
	input->segment = skb->vlan_tci;
	return HIT;
}

/* Parses a frame on a port or on a physical network's NIC. */
INLINE enum outcome parse_plain(struct __sk_buff *skb, struct packet *packet)
{
	return take_input(skb, &packet->key.input) ?: parse_skb(skb, 0, packet);
}

INLINE bool is_ipv4(const struct frame *frame, const __u32 offset)
{
	const void *eth = frame->data + offset;

	return eth + ETH_HLEN + sizeof(struct iphdr) + sizeof(struct udphdr) <= frame->end &&
	       ETHERTYPE(eth) == bpf_htons(ETH_P_IP);
}

/*
 * Makes room for the outer headers, and leaves the skb as the kernel's VXLAN device would, so that a flow takes the
 * same queue of the NIC on both paths: it has the inner packet's hash, and has forgotten the queue that it came in by.
 */
INLINE bool push_tunnel(struct __sk_buff *skb, bool ipv6, __s32 size)
{
	bpf_get_hash_recalc(skb);
	skb->queue_mapping = 0;
	return !bpf_skb_adjust_room(skb, size, BPF_ADJ_ROOM_MAC,
				    BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP |
				    (ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4) |
				    BPF_F_ADJ_ROOM_ENCAP_L2_ETH | BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN));
}

/*
 * Takes the outer headers off. A tap chooses its queue by parsing what skb->protocol names, and on every kernel
 * bpf_skb_change_proto can set that. It also resizes the outer IP header, which the next step makes up for; that step
 * cannot fail after it, since the bytes are linear and the skb's own.
 */
INLINE bool pull_tunnel(struct __sk_buff *skb, const struct packet *packet)
{
	__be16 protocol = ethertype_of(packet->key.tuple.ipv6);

	if (skb->protocol != protocol && bpf_skb_change_proto(skb, protocol, 0))
		return false;
	if (bpf_skb_adjust_room(skb, -vxlan_overhead(packet->key.tuple.ipv6), BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_NO_CSUM_RESET))
		return false;
	/* The outer UDP header counts as one of the checksums that the NIC has verified, even if it has none. */
	bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	return true;
}

/* Resizing is the only step that can fail, so it comes first and a refused packet is left as it was. */
INLINE bool resize_skb(struct __sk_buff *skb, const struct plan *plan, const struct packet *packet)
{
	__s32 change = front_of(plan, false) - packet->front;

	if (!change)
		return true;
	if (plan->tunnelled)
		return push_tunnel(skb, plan->tunnel.ipv6, change);
	/* The kernel resizes no frame that has a VLAN tag within it. */
	return packet->front > vxlan_overhead(false) && pull_tunnel(skb, packet);
}

/* Only the helper knows whether the field holds a checksum or a seed for the NIC. */
INLINE void update_skb_checksum(struct __sk_buff *skb, const struct plan *plan, const struct packet *packet,
				__u16 difference, const __u64 flags)
{
	__u32 transport;

	if (!difference)
		return;
	transport = front_of(plan, false) + sizeof(struct iphdr);
	if (packet->key.tuple.protocol == IPPROTO_TCP)
		bpf_l4_csum_replace(skb, transport + offsetof(struct tcphdr, check), 0, difference, flags);
	else
		bpf_l4_csum_replace(skb, transport + offsetof(struct udphdr, check), 0, difference,
				    flags | BPF_F_MARK_MANGLED_0);
}

INLINE bool rewrite_skb(struct __sk_buff *skb, const struct plan *plan, struct packet *packet)
{
	struct frame frame = frame_of_skb(skb);
	void *ip = write_front(&frame, plan, packet, false);
	__u16 by_addresses, by_ports;

	/* The parser has seen these bytes; the checks are for the verifier. */
	if (!ip || ip + sizeof(struct iphdr) + sizeof(struct udphdr) > frame.end)
		return false;
	if (!plan->rewrites)
		return true;
	if (packet->key.tuple.ipv6) {
		/* Keeps up the sum that a NIC may have taken of the whole packet. */
		bpf_csum_update(skb, rewrite_ipv6(ip, plan));
		return true;
	}

	by_addresses = rewrite_ipv4(ip, plan);
	by_ports = rewrite_ports(ip + sizeof(struct iphdr), plan);
	update_skb_checksum(skb, plan, packet, by_addresses, BPF_F_PSEUDO_HDR);
	update_skb_checksum(skb, plan, packet, by_ports, 0);
	return true;
}

INLINE int forward_skb(struct __sk_buff *skb, const struct plan *plan, struct packet *packet)
{
	if (skb->vlan_present)
		bpf_skb_vlan_pop(skb);
	if ((plan->rewrites || plan->tunnelled || packet->front != ETH_HLEN) && !rewrite_skb(skb, plan, packet))
		return STEP_BROKEN;
	if (plan->vlan_tag)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), plan->vlan_tag);

	skb->tc_index = UNNOTED;
	bpf_redirect(plan->ifindex, 0);
	return STEP_REDIRECTED;
}

/* Forwards a parsed packet if it has a lease. Sets flow to its entry, or NULL. */
INLINE int forward_leased(struct __sk_buff *skb, struct packet *packet, struct flow **flow)
{
	struct plan plan;
	enum outcome outcome = look_up(this_node(), packet, flow, &plan);

	if (outcome)
		return outcome;
	if (!resize_skb(skb, &plan, packet))
		return MISS_no_headroom;
	count_hit(*flow, &plan, packet);
	return forward_skb(skb, &plan, packet);
}

INLINE int leave_to_ovs(struct __sk_buff *skb, struct packet *packet, enum outcome outcome)
{
	stream_observe(this_node(), packet);
	skb->tc_index = miss(this_node(), packet, outcome) ? 0 : UNNOTED;
	return TC_PASS;
}

/*
 * A miss parses its packet anew. No helper is then ever given the address of a hit's packet, which can stay in
 * registers and lose the fields that only a miss reads.
 */
__noinline int miss_plain(struct __sk_buff *skb, enum outcome outcome)
{
	struct packet packet = {};

	return leave_to_ovs(skb, &packet, parse_plain(skb, &packet) ?: outcome);
}

__noinline int forward_any(struct __sk_buff *skb)
{
	struct packet packet = {};
	struct flow *flow;

	if (!switched_on())
		return MISS_switched_off;
	return parse_plain(skb, &packet) ?: forward_leased(skb, &packet, &flow);
}

/* The same for the usual packet, which the compiler can then assume. */
__noinline int forward_ipv4(struct __sk_buff *skb)
{
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};
	struct flow *flow;

	if (!switched_on() || !is_ipv4(&frame, 0) || take_input(skb, &packet.key.input) || parse_frame(&frame, 0, &packet))
		return STEP_UNUSUAL;
	return forward_leased(skb, &packet, &flow);
}

INLINE int input_plain(struct __sk_buff *skb)
{
	int step = forward_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_any(skb);
	return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : step == STEP_BROKEN ? TC_ACT_SHOT : miss_plain(skb, step);
}

/* On ports, and on the NICs of physical networks. */
SEC("tc")
int shunt_port(struct __sk_buff *skb)
{
	return input_plain(skb);
}

/*
 * On the uplink, a short cut for VXLAN packets that have a lease. All others go up the IP stack to shunt_tunnel,
 * which counts and predicts them. So do those with a checksum to verify, and GSO packets: TCP loses segments if
 * bpf_skb_adjust_room strips their header.
 */
INLINE int forward_vxlan(struct __sk_buff *skb, struct packet *packet)
{
	struct flow *flow;
	struct plan plan;

	if (!look_up(this_node(), packet, &flow, &plan) && !packet->segmented && !flow->in_stack && ecn_survives(packet) &&
	    resize_skb(skb, &plan, packet)) {
		count_hit(flow, &plan, packet);
		return forward_skb(skb, &plan, packet);
	}
	if (flow)
		flow->in_stack = true;
	return STEP_PASSED;
}

__noinline int forward_vxlan_any(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};
	enum outcome outcome = skb->vlan_present ? NOT_VXLAN : parse_vxlan(&frame, node, &packet, NULL);

	if (outcome)
		return outcome == NOT_VXLAN ? STEP_NOT_VXLAN : STEP_PASSED;
	if (!switched_on() || packet.outer_checksum || parse_skb(skb, vxlan_overhead(node->underlay_ipv6), &packet))
		return STEP_PASSED;
	return forward_vxlan(skb, &packet);
}

__noinline int forward_vxlan_ipv4(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};

	if (!switched_on() || skb->vlan_present || node->underlay_ipv6 || !is_ipv4(&frame, vxlan_overhead(false)) ||
	    parse_vxlan4(&frame, node, &packet, NULL) || packet.outer_checksum ||
	    parse_frame(&frame, vxlan_overhead(false), &packet))
		return STEP_UNUSUAL;
	return forward_vxlan(skb, &packet);
}

SEC("tc")
int shunt_uplink(struct __sk_buff *skb)
{
	int step = forward_vxlan_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_vxlan_any(skb);
	if (step == STEP_NOT_VXLAN && this_node()->uplink_shared)
		return input_plain(skb);
	return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : step == STEP_BROKEN ? TC_ACT_SHOT : TC_PASS;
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

__noinline int forward_decapsulated(struct __sk_buff *skb)
{
	struct flow *flow = NULL;
	struct packet packet = {};
	int step;

	if (!switched_on())
		return MISS_switched_off;
	step = parse_decapsulated(skb, this_node(), &packet) ?: forward_leased(skb, &packet, &flow);
	if (flow && flow->in_stack)
		flow->in_stack = false;
	return step;
}

__noinline int miss_decapsulated(struct __sk_buff *skb, enum outcome outcome)
{
	struct packet packet = {};

	return leave_to_ovs(skb, &packet, parse_decapsulated(skb, this_node(), &packet) ?: outcome);
}

/* On OVS's VXLAN device, where the kernel has checked and removed the outer headers. */
SEC("tc")
int shunt_tunnel(struct __sk_buff *skb)
{
	int step = forward_decapsulated(skb);

	return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : step == STEP_BROKEN ? TC_ACT_SHOT : miss_decapsulated(skb, step);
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

/* Not a step of its own: the stack has no room for one more frame. */
INLINE int confirm_sent(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct plan plan = { .ifindex = skb->ifindex };
	struct packet packet = {};

	if (parse_sent(skb, node, &packet, &plan) || is_tcp_control(&packet))
		return TC_PASS;
	if (switched_on())
		confirm(node, &packet, &plan);
	follow_sent(node, &packet);
	return TC_PASS;
}

/* At the egress of every device that has an input hook, the tunnel device apart. */
SEC("tc")
int shunt_confirm(struct __sk_buff *skb)
{
	if (skb->tc_index != UNNOTED)
		return confirm_sent(skb);
	skb->tc_index = 0;
	return TC_PASS;
}
