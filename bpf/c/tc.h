/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Entry points for TC: the input hooks of the kernel datapath, and the confirming hook of both datapaths. */
#pragma once

#include "addressbudgets.h"
#include "confirm.h"
#include "hints.h"
#include "input.h"
#include "natopen.h"
#include "programs.h"
#include "reports.h"
#include "rewrite.h"
#include "work.h"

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
 * Gives the skb the hash by which the kernel chooses a NIC's queue and a tunnel's source port, and returns it. Hits and
 * misses both get it, so a flow keeps to one way through the underlay. The kernel's own would cost more than a look-up.
 */
INLINE __u32 set_hash(struct __sk_buff *skb, const struct tuple *tuple)
{
	__u64 hash = stir(this_node()->seed ^ WORD(tuple->source, 0) ^ WORD(tuple->destination, 0) << 32);

	if (tuple->ipv6)
		hash = mix_words(hash, tuple->source + sizeof(__u64), 3);
	hash = mix(hash, PORTS(tuple));
	bpf_set_hash(skb, hash);
	return hash;
}

/* Is the kernel's choice. Geneve's device takes any port but the first and the last, and VXLAN's a local one. */
INLINE __u16 outer_source_port(enum encapsulation encapsulation, __u32 hash)
{
	__u64 spread = hash ^ hash << 16;

	if (encapsulation == ENCAP_GENEVE)
		return 1 + (spread * 0xfffe >> 32);
	return opening_value.first_port + (spread * opening_value.port_count >> 32);
}

/* Makes room for the outer headers. Like the kernel's tunnel devices, it has the skb forget the queue that it came in by. */
INLINE bool push_tunnel(struct __sk_buff *skb, struct plan *plan, const struct packet *packet, __s32 size)
{
	__u32 hash = set_hash(skb, &packet->key.tuple);

	/* A path has only seen the source port of one flow. */
	if (plan->checks)
		plan->tunnel.source_port = outer_source_port(plan->encapsulation, hash);
	skb->queue_mapping = 0;
	return !bpf_skb_adjust_room(skb, size, BPF_ADJ_ROOM_MAC,
				    BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L2_ETH | BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN) |
				    (plan->encapsulation == ENCAP_GRE ? BPF_F_ADJ_ROOM_ENCAP_L4_GRE : BPF_F_ADJ_ROOM_ENCAP_L4_UDP) |
				    (plan->tunnel.ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4));
}

/* BPF_F_ADJ_ROOM_DECAP_L4_UDP, from Linux 7.3 on: the packet is no longer to be segmented as a tunnel's. */
#define ADJ_ROOM_DECAP_UDP (1 << 10)

/*
 * Takes the outer headers off. A tap chooses its queue by parsing what skb->protocol names, and on every kernel
 * bpf_skb_change_proto can set that. It also resizes the outer IP header, which the next step makes up for; that step
 * cannot fail after it, since the bytes are linear and the skb's own.
 */
INLINE bool pull_tunnel(struct __sk_buff *skb, const struct packet *packet)
{
	enum encapsulation encapsulation = encapsulation_of(&packet->key.input);
	__be16 protocol = ethertype_of(packet->key.tuple.ipv6);
	__u64 flags = BPF_F_ADJ_ROOM_NO_CSUM_RESET | (packet->segmented ? BPF_F_ADJ_ROOM_FIXED_GSO | ADJ_ROOM_DECAP_UDP : 0);

	if (skb->protocol != protocol && bpf_skb_change_proto(skb, protocol, 0))
		return false;
	if (bpf_skb_adjust_room(skb, -tunnel_overhead(encapsulation, packet->key.tuple.ipv6), BPF_ADJ_ROOM_MAC, flags))
		return false;
	/* The outer UDP header counts as one of the checksums that the NIC has verified, even if it has none. */
	if (encapsulation != ENCAP_GRE)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	return true;
}

INLINE bool resize_skb(struct __sk_buff *skb, struct plan *plan, const struct packet *packet)
{
	__s32 change = front_of(plan, false) - packet->front;

	if (!change)
		return true;
	if (plan->encapsulation)
		return push_tunnel(skb, plan, packet, change);
	/* The kernel resizes no frame that has a VLAN tag within it. */
	return is_tunnel(&packet->key.input) && pull_tunnel(skb, packet);
}

/* Is the only step that can fail, so it comes first and a refused packet is left as it was. */
INLINE enum outcome prepare_skb(struct __sk_buff *skb, struct plan *plan, const struct packet *packet)
{
	const struct tuple *tuple = &packet->key.tuple;

	if (UNLIKELY(plan->tunnel_checksum) && !is_summable(skb, packet->front, tuple->ipv6, tuple->protocol))
		return MISS_tunnel_header;
	return resize_skb(skb, plan, packet) ? HIT : MISS_no_headroom;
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
	/* ICMP's checksum leaves the addresses out. */
	if (!has_ports(&packet->key.tuple))
		return true;
	by_ports = rewrite_ports(ip + sizeof(struct iphdr), plan);
	update_skb_checksum(skb, plan, packet, by_addresses, BPF_F_PSEUDO_HDR);
	update_skb_checksum(skb, plan, packet, by_ports, 0);
	return true;
}

INLINE int forward_skb(struct __sk_buff *skb, const struct plan *plan, struct packet *packet)
{
	if (skb->vlan_present)
		bpf_skb_vlan_pop(skb);
	if ((plan->rewrites || plan->encapsulation || packet->front != ETH_HLEN) && !rewrite_skb(skb, plan, packet))
		return STEP_BROKEN;
	if (UNLIKELY(plan->tunnel_checksum))
		write_skb_tunnel_sum(skb, plan->tunnel.ipv6);
	if (plan->vlan_tag)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), plan->vlan_tag);

	skb->tc_index = REDIRECTED;
	bpf_redirect(plan->ifindex, 0);
	return STEP_REDIRECTED;
}

INLINE int forward_permitted(struct __sk_buff *skb, struct packet *packet, struct plan *plan)
{
	enum outcome refusal = prepare_skb(skb, plan, packet);

	if (UNLIKELY(refusal))
		return refusal;
	if (!hit_is_within_budget(plan, packet))
		return STEP_BROKEN;
	count_hit(plan, packet);
	return forward_skb(skb, plan, packet);
}

__noinline int forward_admitted(struct __sk_buff *skb)
{
	struct work *work = my_work();
	struct flow *path;
	__u64 hash;

	if (!work)
		return MISS_unconfirmed;
	/* A packet without a connection counts on its path. */
	if (!(work->plan.checks & CHECK_CONNECTION) && (path = any_path_of(this_node(), &work->packet.key, &hash)))
		count_on_lease(path, &work->packet);
	return forward_permitted(skb, &work->packet, &work->plan);
}

__noinline int admit_work(struct __sk_buff *skb)
{
	struct work *work = my_work();
	__u32 begun = 0;
	bool admitted;

	if (!work)
		return MISS_unconfirmed;
	if (work->plan.checks & CHECK_TRANSLATION) {
		begun = admit_translated();
		admitted = begun & CHECK_PATH;
	} else {
		admitted = admit(work, &begun);
	}
	/* A connection that has opened at one port takes OVS with a hint if the next refuses, and is not new there. */
	report_openings(skb, work, begun);
	return admitted ? HIT : lacks_lease(&work->packet);
}

INLINE int admit_if_asked(struct __sk_buff *skb, int step)
{
	return step == STEP_ADMIT ? admit_work(skb) ?: forward_admitted(skb) : step;
}

/* Says whether a deferred packet from a tunnel concerns no stream, hint or budget. */
INLINE bool needs_only_counting(const struct packet *packet)
{
	return packet->key.tuple.protocol != IPPROTO_TCP && (!opening_value.hint || opening_value.dormant) && !this_node()->meters_received;
}

/* Forwards a parsed packet if it has a lease. Otherwise the packet is left in work, for the steps that follow. */
INLINE int forward_leased(struct __sk_buff *skb, struct packet *packet, struct work *work, const bool in_work, const enum hook hook)
{
	struct plan *plan = NULL;
	int step = look_up(this_node(), packet, work, &plan, hook);

	if (LIKELY(!step)) {
		step = prepare_skb(skb, plan, packet);
		if (LIKELY(!step)) {
			if (!hit_is_within_budget(plan, packet))
				return STEP_BROKEN;
			count_hit(plan, packet);
			return forward_skb(skb, plan, packet);
		}
	}
	if (hook == ON_UPLINK && step >= STEP_DEFERRED && needs_only_counting(packet)) {
		count(MISS_deferred);
		skb->tc_index = COUNTED;
	}
	if (!in_work && (hook != ON_UPLINK || step == STEP_ADMIT))
		work->packet = *packet;
	return step;
}

/* Added to the outcome of a miss for a frame that the parser has refused. */
#define UNPARSED (2 * STEP_DEFERRED)

/* Forwards what a parser has put in work, with the outcome given. */
INLINE int forward_parsed(struct __sk_buff *skb, struct work *work, enum outcome parsed, const enum hook hook)
{
	if (parsed)
		return parsed | UNPARSED;
	return switched_on() ? forward_leased(skb, &work->packet, work, true, hook) : MISS_switched_off;
}

/* Does what is left for the packet in work. */
__noinline int leave_to_ovs(struct __sk_buff *skb, int step, bool hinted)
{
	struct work *work = my_work();

	if (!work)
		return TC_PASS;
	if (UNLIKELY(this_node()->meters_received) && !pay_as_arrived(&work->packet.key, skb->len))
		return TC_ACT_SHOT;
	work->packet.hinted = hinted;
	if (!(step & UNPARSED) && !is_tunnel(&work->packet.key.input))
		set_hash(skb, &work->packet.key.tuple);
	if (!hinted)
		stream_observe(this_node(), &work->packet);
	if (step & STEP_DEFERRED) {
		__u32 slot = step - STEP_DEFERRED;

		count(MISS_deferred);
		if (slot)
			tally(&tallies, &slot, false);
		skb->tc_index = UNNOTED;
		return TC_PASS;
	}
	skb->tc_index = miss(this_node(), &work->packet, step & ~UNPARSED) ? 0 : UNNOTED;
	return TC_PASS;
}

/* Clears the packet in which a frame is read for its hint, and returns its input. */
INLINE struct place *blank_other(void)
{
	struct work *work = my_work();

	if (!work)
		return NULL;
	__builtin_memset(&work->other, 0, sizeof(work->other));
	return &work->other.key.input;
}

INLINE bool hint_plain(struct __sk_buff *skb, bool parsed)
{
	struct place *input = parsed ? NULL : blank_other();

	drop_hint(skb);
	if (opening_value.dormant)
		return false;
	/* OVS goes by a tag's VLAN id, whatever its protocol, and takes a tag without one for none. */
	if (input) {
		input->ifindex = skb->ifindex;
		input->segment = skb->vlan_present ? skb->vlan_tci & VLAN_ID_MASK : 0;
	}
	return hint_input(skb, parsed);
}

__noinline int forward_any(struct __sk_buff *skb)
{
	struct work *work = blank_work();

	return work ? forward_parsed(skb, work, parse_plain(skb, &work->packet), ON_PORT) : STEP_BROKEN;
}

/*
 * The same for the usual packet, which the compiler can then assume. No helper is given the packet's address, so it can
 * stay in registers.
 */
__noinline int forward_ipv4(struct __sk_buff *skb)
{
	struct work *work = my_work();
	struct frame frame = frame_of_skb(skb);
	struct packet packet = {};

	if (!work || !switched_on() || !is_ipv4(&frame, 0) || take_input(skb, &packet.key.input) || parse_frame(&frame, 0, &packet) ||
	    !has_ports(&packet.key.tuple))
		return STEP_UNUSUAL;
	return forward_leased(skb, &packet, work, false, ON_PORT);
}

/* On ports, and on the NICs of physical networks. */
SEC("tc")
int shunt_port(struct __sk_buff *skb)
{
	int step = forward_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_any(skb);
	step = admit_if_asked(skb, step);
	if (step == STEP_REDIRECTED || step == STEP_BROKEN)
		return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : TC_ACT_SHOT;
	return leave_to_ovs(skb, step, opening_value.hint && hint_plain(skb, !(step & UNPARSED)));
}

/* On ports that have a limit on what they send. */
SEC("tc")
int shunt_limited(struct __sk_buff *skb)
{
	if (!pay_as_sent(skb))
		return TC_ACT_SHOT;
	bpf_tail_call(skb, &programs, PROGRAM_PORT);
	return TC_PASS;
}

/*
 * On the uplink, a short cut for tunnelled packets that have a lease. All others go up the IP stack to shunt_tunnel,
 * which counts and predicts them. So do those with a checksum to verify, and before Linux 7.3 GSO packets.
 */
__noinline int forward_tunnelled_any(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct work *work = blank_work();
	struct frame frame = frame_of_skb(skb);
	enum outcome outcome;

	if (!work)
		return STEP_PASSED;
	outcome = skb->vlan_present ? NOT_TUNNELLED : parse_tunnel(&frame, node, &work->packet, NULL);
	if (outcome)
		return outcome == NOT_TUNNELLED ? STEP_NOT_TUNNELLED : STEP_PASSED;
	if (!switched_on() || work->packet.outer_checksum || parse_skb(skb, inner_offset(node, &work->packet), &work->packet))
		return STEP_PASSED;
	return forward_leased(skb, &work->packet, work, true, ON_UPLINK);
}

/* The same for VXLAN and Geneve with IPv4 on both sides. */
__noinline int forward_tunnelled_ipv4(struct __sk_buff *skb)
{
	const struct node *node = this_node();
	struct work *work = my_work();
	struct frame frame = frame_of_skb(skb);
	const __u32 offset = tunnel_overhead(ENCAP_VXLAN, false);
	struct packet packet = {};

	if (!work || !switched_on() || skb->vlan_present || node->underlay_ipv6 || !is_ipv4(&frame, offset) ||
	    parse_tunnel4(&frame, node, &packet, NULL, false) || packet.outer_checksum || parse_frame(&frame, offset, &packet) ||
	    !has_ports(&packet.key.tuple))
		return STEP_UNUSUAL;
	return forward_leased(skb, &packet, work, false, ON_UPLINK);
}

SEC("tc")
int shunt_uplink(struct __sk_buff *skb)
{
	int step = forward_tunnelled_ipv4(skb);

	if (LIKELY(step == STEP_REDIRECTED))
		return TC_ACT_REDIRECT;
	if (step == STEP_UNUSUAL)
		step = forward_tunnelled_any(skb);
	step = admit_if_asked(skb, step);
	if (step == STEP_NOT_TUNNELLED && this_node()->uplink_shared)
		bpf_tail_call(skb, &programs, PROGRAM_PORT);
	return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : step == STEP_BROKEN ? TC_ACT_SHOT : TC_PASS;
}

INLINE enum encapsulation encapsulation_on(const struct node *node, __u32 ifindex)
{
	UNROLLED
	for (enum encapsulation kind = ENCAP_VXLAN; kind < ENCAPSULATIONS; kind++) {
		if (node->tunnel_devices[kind] == ifindex)
			return kind;
	}
	return ENCAP_NONE;
}

/* Geneve's options are for OVS to read. */
INLINE bool has_options(struct __sk_buff *skb)
{
	__u32 first;
	long size = bpf_skb_get_tunnel_opt(skb, &first, sizeof(first));

	return size && size != -ENOENT;
}

INLINE enum outcome parse_tunnel_key(struct __sk_buff *skb, const struct node *node, struct place *input)
{
	enum encapsulation encapsulation = encapsulation_on(node, skb->ifindex);
	__u64 flags = node->underlay_ipv6 ? BPF_F_TUNINFO_IPV6 : 0;
	struct bpf_tunnel_key key = {};
	bool has_local = !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), flags);

	if (!encapsulation)
		return MISS_unknown_input;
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
	input->ifindex = -encapsulation;
	input->segment = key.tunnel_id;
	return (key.tunnel_tos & ECN_MASK) == ECN_CE || (encapsulation == ENCAP_GENEVE && has_options(skb)) ? MISS_tunnel_header : HIT;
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

	return work ? forward_parsed(skb, work, parse_decapsulated(skb, this_node(), &work->packet), ON_TUNNEL) : STEP_BROKEN;
}

__noinline bool hint_decapsulated(struct __sk_buff *skb, bool parsed)
{
	struct place *input = parsed ? NULL : blank_other();

	drop_hint(skb);
	return (!input || parse_tunnel_key(skb, this_node(), input) != MISS_unknown_input) && hint_input(skb, parsed);
}

/* On OVS's tunnel devices, where the kernel has checked and removed the outer headers. */
SEC("tc")
int shunt_tunnel(struct __sk_buff *skb)
{
	int step;

	if (UNLIKELY(skb->tc_index == COUNTED)) {
		if (opening_value.hint)
			drop_hint(skb);
		skb->tc_index = UNNOTED;
		return TC_PASS;
	}
	step = admit_if_asked(skb, forward_decapsulated(skb));
	if (step == STEP_REDIRECTED || step == STEP_BROKEN)
		return step == STEP_REDIRECTED ? TC_ACT_REDIRECT : TC_ACT_SHOT;
	return leave_to_ovs(skb, step, opening_value.hint && hint_decapsulated(skb, !(step & UNPARSED)));
}

INLINE enum outcome parse_sent(struct __sk_buff *skb, const struct node *node, struct packet *packet,
			       struct plan *plan)
{
	enum outcome outcome;

	if (skb->ifindex == node->uplink) {
		struct frame frame = frame_of_skb(skb);

		outcome = skb->vlan_present ? NOT_TUNNELLED : parse_tunnel(&frame, node, packet, &plan->tunnel);
		if (outcome != NOT_TUNNELLED) {
			plan->encapsulation = encapsulation_of(&packet->key.input);
			plan->tunnel_checksum = packet->outer_checksum;
			return outcome ?: parse_skb(skb, inner_offset(node, packet), packet);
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

/* Stamps a datagram that OVS delivers to a port, wherever it has come from. Plain IPv4 is read without a helper. */
__noinline int stamp_if_datagram(struct __sk_buff *skb)
{
	struct frame frame = frame_of_skb(skb);
	const struct iphdr *ip = frame.data + ETH_HLEN;
	struct tuple tuple = {};
	struct layer layer = {};

	if (is_ipv4(&frame, 0) && ip_first_byte(ip) == IP_PLAIN && !ip_is_fragment(ip)) {
		IP(tuple.source) = ip->saddr;
		IP(tuple.destination) = ip->daddr;
		PORTS(&tuple) = bpf_ntohl(*(const __be32 *)(ip + 1));
		tuple.protocol = ip->protocol;
	} else if (!read_outermost(skb, &tuple, &layer) || !read_ports(skb, &layer, &tuple)) {
		return 0;
	}
	return tuple.protocol == IPPROTO_UDP ? stamp_delivered(skb->ifindex, skb->vlan_present ? skb->vlan_tci : 0, &tuple) : 0;
}

/* At the egress of every device that has an input hook, the tunnel devices apart. */
SEC("tc")
int shunt_confirm(struct __sk_buff *skb)
{
	__u32 index = skb->tc_index;

	if (UNLIKELY(index != REDIRECTED)) {
		if (opening_value.hint && !opening_value.dormant && skb->ifindex != this_node()->uplink)
			stamp_if_datagram(skb);
		if (index != UNNOTED)
			return confirm_sent(skb);
	}
	skb->tc_index = 0;
	return TC_PASS;
}
