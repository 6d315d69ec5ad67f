/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Entry points for XDP. The userspace datapath reads its ports through packet sockets, which get their copy of a
 * frame before TC runs, so only XDP can take a frame away from it.
 */
#pragma once

#include "addressbudgets.h"
#include "input.h"
#include "rewrite.h"
#include "tunnelsum.h"

INLINE struct frame frame_of_xdp(const struct xdp_md *xdp)
{
	struct frame frame = { .data = (void *)(long)xdp->data, .end = (void *)(long)xdp->data_end };

	frame.length = frame.end - frame.data;
	return frame;
}

/* Adds difference to a finished checksum. A UDP packet may have none, and then keeps having none. */
INLINE bool update_transport_checksum(const struct frame *frame, struct iphdr *ip, __u16 difference)
{
	struct tcphdr *tcp = (void *)(ip + 1);
	struct udphdr *udp = (void *)(ip + 1);

	if (ip->protocol == IPPROTO_TCP) {
		if ((void *)(tcp + 1) > frame->end)
			return false;
		tcp->check = ~csum_fold((__u16)~tcp->check + difference);
	} else {
		if ((void *)(udp + 1) > frame->end)
			return false;
		if (udp->check)
			udp->check = (__u16)~csum_fold((__u16)~udp->check + difference) ?: 0xffff;
	}
	return true;
}

INLINE int send_xdp(struct xdp_md *xdp, const struct plan *plan, struct packet *packet)
{
	struct frame frame = frame_of_xdp(xdp);
	void *ip = write_front(&frame, plan, packet, true);

	/* The parser has seen these bytes; the checks are for the verifier. */
	if (!ip || ip + sizeof(struct iphdr) + sizeof(struct udphdr) > frame.end)
		return STEP_BROKEN;
	if (plan->rewrites && packet->key.tuple.ipv6) {
		rewrite_ipv6(ip, plan);
	} else if (plan->rewrites && !has_ports(&packet->key.tuple)) {
		rewrite_ipv4(ip, plan);
	} else if (plan->rewrites) {
		__u16 difference = csum_fold(rewrite_ipv4(ip, plan) + rewrite_ports(ip + sizeof(struct iphdr), plan));

		if (difference && !update_transport_checksum(&frame, ip, difference))
			return STEP_BROKEN;
	}
	if (plan->tunnel_checksum)
		write_tunnel_sum(xdp, &frame, plan->tunnel.ipv6);
	bpf_redirect(plan->ifindex, 0);
	return STEP_REDIRECTED;
}

INLINE int parse_xdp(struct xdp_md *xdp, const struct node *node, struct packet *packet)
{
	struct frame frame = frame_of_xdp(xdp);
	enum outcome outcome = NOT_TUNNELLED;

	if (xdp->ingress_ifindex == node->uplink) {
		outcome = parse_tunnel(&frame, node, packet, NULL);
		if (outcome == NOT_TUNNELLED && !node->uplink_shared)
			return STEP_PASSED;
	}
	if (outcome == NOT_TUNNELLED) {
		packet->key.input.ifindex = xdp->ingress_ifindex;
		return parse_frame(&frame, 0, packet);
	}
	if (outcome)
		return outcome;
	if (packet->outer_checksum && tunnel_sum(xdp, node->underlay_ipv6) != 0xffff)
		return MISS_malformed;
	outcome = parse_frame(&frame, inner_offset(node, packet), packet);
	return outcome ?: ecn_survives(packet) ? HIT : MISS_tunnel_header;
}

/* Nothing opens on the userspace datapath, so there are no paths. */
__noinline int forward_xdp(struct xdp_md *xdp)
{
	const struct node *node = this_node();
	struct work *work = my_work();
	struct packet packet = {};
	int step = !work || !switched_on() ? MISS_switched_off : parse_xdp(xdp, node, &packet);
	__u64 now = bpf_jiffies64(), hash;
	const struct plan *plan;
	struct flow *flow;
	__s32 change;

	if (step)
		return step;
	hash = flow_hash(node, &packet.key);
	flow = if_running(flow_find(hash, &packet.key), now);
	if (!flow)
		return lacks_lease(&packet);
	plan = leased_plan(work, flow, hash, &packet.key, now);
	step = take_flow(flow, plan, &packet, now, ON_PORT);
	if (step)
		return step;
	change = packet.front - front_of(plan, true);
	if (change && bpf_xdp_adjust_head(xdp, change))
		return MISS_no_headroom;
	count_hit(plan, &packet);
	return send_xdp(xdp, plan, &packet);
}

/*
 * The userspace datapath's conntrack cannot check the sequence numbers of a connection that it sees only parts of, and
 * would close it for good at any FIN or RST. It takes one that also has SYN for invalid, which is what its own check
 * would have found, and the port's firewall drops it.
 */
INLINE void mark_invalid(const struct xdp_md *xdp, const struct packet *packet)
{
	struct frame frame = frame_of_xdp(xdp);
	struct tcphdr *tcp = frame.data + packet->front + ip_header_size(packet->key.tuple.ipv6);

	if ((void *)(tcp + 1) <= frame.end)
		tcp->syn = 1;
}

__noinline int miss_xdp(struct xdp_md *xdp, enum outcome outcome)
{
	struct packet packet = {};
	int step = parse_xdp(xdp, this_node(), &packet) ?: outcome;

	if (step == STEP_PASSED)
		return XDP_PASS;
	if (stream_observe(this_node(), &packet) && switched_on())
		mark_invalid(xdp, &packet);
	miss(this_node(), &packet, step);
	return XDP_PASS;
}

SEC("xdp")
int shunt_xdp(struct xdp_md *xdp)
{
	int step = forward_xdp(xdp);

	if (step == STEP_REDIRECTED)
		return XDP_REDIRECT;
	return step == STEP_PASSED ? XDP_PASS : step == STEP_BROKEN ? XDP_ABORTED : miss_xdp(xdp, step);
}

/* A sender on a virtual link may leave its checksum to the receiver, and says so only beside the frame. */
INLINE bool checksum_unfinished(const struct frame *frame, const struct packet *packet)
{
	const struct tuple *tuple = &packet->key.tuple;
	const struct udphdr *udp = frame->data + packet->front + ip_header_size(tuple->ipv6);
	__u64 sum = bpf_htons(IPPROTO_UDP);

	UNROLLED
	for (int i = 0; i < 4; i++)
		sum += (__u64)((const __u32 *)tuple->source)[i] + ((const __u32 *)tuple->destination)[i];
	return (void *)(udp + 1) > frame->end || udp->check == csum_fold(sum + udp->len);
}

/*
 * In the uplink's driver on the kernel datapath, a short cut for leased UDP flows from a tunnel to a tap. All else goes
 * on to shunt_uplink: TCP gains more from GRO.
 */
SEC("xdp")
int shunt_native(struct xdp_md *xdp)
{
	const struct node *node = this_node();
	struct frame frame = frame_of_xdp(xdp);
	struct work *work = my_work();
	struct packet packet = {};
	struct plan *plan = NULL;

	if (!work || !switched_on() || parse_tunnel(&frame, node, &packet, NULL) || packet.outer_checksum ||
	    parse_frame(&frame, inner_offset(node, &packet), &packet) || !ecn_survives(&packet) ||
	    packet.key.tuple.protocol != IPPROTO_UDP || checksum_unfinished(&frame, &packet))
		return XDP_PASS;
	if (look_up(node, &packet, work, &plan, IN_DRIVER) || bpf_xdp_adjust_head(xdp, packet.front - front_of(plan, true)))
		return XDP_PASS;
	if (!hit_is_within_budget(plan, &packet))
		return XDP_DROP;
	count_hit(plan, &packet);
	return send_xdp(xdp, plan, &packet) == STEP_REDIRECTED ? XDP_REDIRECT : XDP_ABORTED;
}
