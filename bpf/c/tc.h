/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Entry points for TC: the input hooks of the kernel datapath, and the confirming hook of both datapaths. */
#pragma once

#include "confirm.h"
#include "hints.h"
#include "input.h"
#include "rewrite.h"
#include "work.h"

/* Lets the next filter, and then OVS, have the packet. */
#define TC_PASS TC_ACT_UNSPEC

/*
 * Values of tc_index. A packet that has no note cannot be confirmed. A redirected one meets the confirming hook too, and
 * must not vouch for itself.
 */
#define UNNOTED 0x5348
#define REDIRECTED 0x5349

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
INLINE bool push_tunnel(struct __sk_buff *skb, struct plan *plan, __s32 size)
{
	__u32 hash = bpf_get_hash_recalc(skb);
	bool ipv6 = plan->tunnel.ipv6;

	/* A path has only seen the source port of one flow. */
	if (plan->checks)
		plan->tunnel.source_port = opening_value.first_port + ((__u64)(hash ^ hash << 16) * opening_value.port_count >> 32);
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
INLINE bool resize_skb(struct __sk_buff *skb, struct plan *plan, const struct packet *packet)
{
	__s32 change = front_of(plan, false) - packet->front;

	if (!change)
		return true;
	if (plan->tunnelled)
		return push_tunnel(skb, plan, change);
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

	skb->tc_index = REDIRECTED;
	bpf_redirect(plan->ifindex, 0);
	return STEP_REDIRECTED;
}

INLINE int forward_permitted(struct __sk_buff *skb, struct packet *packet, struct plan *plan, struct flow *lease)
{
	if (!resize_skb(skb, plan, packet))
		return MISS_no_headroom;
	count_hit(lease, plan, packet);
	return forward_skb(skb, plan, packet);
}

/* Forwards a packet that a lease serves by the plan in work, or leaves it to the step that admits. */
INLINE int forward_found(struct __sk_buff *skb, struct packet *packet, struct work *work, const struct found *found, const bool in_work)
{
	if (!work->plan.checks || passes_at_once(found, packet, &work->plan))
		return forward_permitted(skb, packet, &work->plan, found->lease);
	if (!in_work)
		work->packet = *packet;
	work->zone = found->lease->zone;
	return STEP_ADMIT;
}

__noinline int forward_admitted(struct __sk_buff *skb)
{
	struct work *work = my_work();
	struct flow *path = NULL;

	if (!work)
		return MISS_unconfirmed;
	/* A packet without a connection counts on its path. */
	if (!(work->plan.checks & CHECK_CONNECTION))
		path = path_find(path_hash(this_node(), &work->packet.key), &work->packet.key);
	return forward_permitted(skb, &work->packet, &work->plan, path);
}

__noinline int admit_work(void)
{
	struct work *work = my_work();

	if (!work)
		return MISS_unconfirmed;
	if (admit(&work->packet, &work->plan, work->zone))
		return HIT;
	return is_tcp_control(&work->packet) ? MISS_tcp_control : MISS_unconfirmed;
}

INLINE int admit_if_asked(struct __sk_buff *skb, int step)
{
	return step == STEP_ADMIT ? admit_work() ?: forward_admitted(skb) : step;
}

/* Forwards a parsed packet if it has a lease. On the tunnel device it ends the wait of those behind it. */
INLINE int forward_leased(struct __sk_buff *skb, struct packet *packet, struct work *work, const bool in_work, const bool decapsulated)
{
	struct found found = {};
	enum outcome outcome = look_up(this_node(), packet, &found, &work->plan, true);
	bool *waiting = decapsulated ? in_stack(&found) : NULL;

	if (waiting && *waiting)
		*waiting = false;
	return outcome ?: forward_found(skb, packet, work, &found, in_work);
}

INLINE int leave_to_ovs(struct __sk_buff *skb, struct packet *packet, enum outcome outcome, bool hinted)
{
	packet->hinted = hinted;
	if (!hinted)
		stream_observe(this_node(), packet);
	skb->tc_index = miss(this_node(), packet, outcome) ? 0 : UNNOTED;
	return TC_PASS;
}

__noinline bool hint_plain(struct __sk_buff *skb)
{
	struct work *work = blank_work();

	if (!work)
		return false;
	drop_hint(skb);
	/* OVS goes by a tag's VLAN id, whatever its protocol, and takes a tag without one for none. */
	work->packet.key.input.ifindex = skb->ifindex;
	if (skb->vlan_present)
		work->packet.key.input.segment = skb->vlan_tci & VLAN_ID_MASK;
	return hint(skb, &work->packet);
}

/*
 * A miss parses its packet anew. No helper is then ever given the address of a hit's packet, which can stay in
 * registers and lose the fields that only a miss reads.
 */
__noinline int miss_plain(struct __sk_buff *skb, enum outcome outcome, bool hinted)
{
	struct packet packet = {};

	return leave_to_ovs(skb, &packet, parse_plain(skb, &packet) ?: outcome, hinted);
}

__noinline int forward_any(struct __sk_buff *skb)
{
	struct work *work = blank_work();

	if (!work || !switched_on())
		return MISS_switched_off;
	return parse_plain(skb, &work->packet) ?: forward_leased(skb, &work->packet, work, true, false);
}

/* The same for the usual packet, which the compiler can then assume. */
__noinline int forward_ipv4(struct __sk_buff *skb)
{
	struct work *work = my_work();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};

	if (!work || !switched_on() || !is_ipv4(&frame, 0) || take_input(skb, &packet.key.input) || parse_frame(&frame, 0, &packet))
		return STEP_UNUSUAL;
	return forward_leased(skb, &packet, work, false, false);
}

INLINE int input_plain(struct __sk_buff *skb)
{
	int step = forward_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_any(skb);
	step = admit_if_asked(skb, step);
	if (step == STEP_REDIRECTED || step == STEP_BROKEN)
		return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : TC_ACT_SHOT;
	return miss_plain(skb, step, opening_value.hint && hint_plain(skb));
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
INLINE int forward_vxlan(struct __sk_buff *skb, struct packet *packet, struct work *work, const bool in_work)
{
	struct found found = {};
	int step = look_up(this_node(), packet, &found, &work->plan, true);
	bool *waiting = in_stack(&found);

	if (!waiting)
		return STEP_PASSED;
	if (!step && !packet->segmented && !*waiting && ecn_survives(packet)) {
		step = forward_found(skb, packet, work, &found, in_work);
		if (step != MISS_no_headroom)
			return step;
	}
	*waiting = true;
	return STEP_PASSED;
}

__noinline int forward_vxlan_any(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct work *work = blank_work();
	struct frame frame = frame_of_skb(skb);
	enum outcome outcome;

	if (!work)
		return STEP_PASSED;
	outcome = skb->vlan_present ? NOT_VXLAN : parse_vxlan(&frame, node, &work->packet, NULL);
	if (outcome)
		return outcome == NOT_VXLAN ? STEP_NOT_VXLAN : STEP_PASSED;
	if (!switched_on() || work->packet.outer_checksum || parse_skb(skb, vxlan_overhead(node->underlay_ipv6), &work->packet))
		return STEP_PASSED;
	return forward_vxlan(skb, &work->packet, work, true);
}

__noinline int forward_vxlan_ipv4(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct work *work = my_work();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};

	if (!work || !switched_on() || skb->vlan_present || node->underlay_ipv6 || !is_ipv4(&frame, vxlan_overhead(false)) ||
	    parse_vxlan4(&frame, node, &packet, NULL) || packet.outer_checksum ||
	    parse_frame(&frame, vxlan_overhead(false), &packet))
		return STEP_UNUSUAL;
	return forward_vxlan(skb, &packet, work, false);
}

SEC("tc")
int shunt_uplink(struct __sk_buff *skb)
{
	int step = forward_vxlan_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_vxlan_any(skb);
	step = admit_if_asked(skb, step);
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
	struct work *work = blank_work();

	if (!work || !switched_on())
		return MISS_switched_off;
	return parse_decapsulated(skb, this_node(), &work->packet) ?: forward_leased(skb, &work->packet, work, true, true);
}

__noinline bool hint_decapsulated(struct __sk_buff *skb)
{
	struct work *work = blank_work();

	drop_hint(skb);
	return work && parse_tunnel_key(skb, this_node(), &work->packet.key.input) != MISS_unknown_input && hint(skb, &work->packet);
}

__noinline int miss_decapsulated(struct __sk_buff *skb, enum outcome outcome, bool hinted)
{
	struct packet packet = {};

	return leave_to_ovs(skb, &packet, parse_decapsulated(skb, this_node(), &packet) ?: outcome, hinted);
}

/* On OVS's VXLAN device, where the kernel has checked and removed the outer headers. */
SEC("tc")
int shunt_tunnel(struct __sk_buff *skb)
{
	int step = admit_if_asked(skb, forward_decapsulated(skb));

	if (step == STEP_REDIRECTED || step == STEP_BROKEN)
		return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : TC_ACT_SHOT;
	return miss_decapsulated(skb, step, opening_value.hint && hint_decapsulated(skb));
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
	struct work *work = blank_work();

	if (!work)
		return TC_PASS;
	work->plan = (struct plan){ .ifindex = skb->ifindex };
	if (parse_sent(skb, node, &work->packet, &work->plan) || is_tcp_control(&work->packet))
		return TC_PASS;
	if (switched_on())
		confirm(node, &work->packet, &work->plan);
	follow_sent(node, &work->packet);
	return TC_PASS;
}

/* At the egress of every device that has an input hook, the tunnel device apart. */
SEC("tc")
int shunt_confirm(struct __sk_buff *skb)
{
	__u32 index = skb->tc_index;

	if (UNLIKELY(index != REDIRECTED)) {
		if (opening_value.hint && skb->ifindex != this_node()->uplink)
			stamp_delivered(skb);
		if (index != UNNOTED)
			return confirm_sent(skb);
	}
	skb->tc_index = 0;
	return TC_PASS;
}
