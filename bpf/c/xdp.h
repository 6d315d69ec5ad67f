/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The input hook of the userspace datapath. OVS reads its ports through packet sockets, which get their copy of a
 * frame before TC runs, so only XDP can take a frame away from it.
 */
#pragma once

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

INLINE int forward_xdp(struct xdp_md *xdp, const struct plan *plan, struct packet *packet)
{
	struct frame frame = frame_of_xdp(xdp);
	void *ip = write_front(&frame, plan, packet, true);

	/* The parser has seen these bytes; the checks are for the verifier. */
	if (!ip || ip + sizeof(struct iphdr) > frame.end)
		return XDP_ABORTED;
	if (plan->rewrites && packet->key.tuple.ipv6) {
		rewrite_ipv6(ip, plan);
	} else if (plan->rewrites) {
		__u16 difference = rewrite_ipv4(ip, plan);

		if (difference && !update_transport_checksum(&frame, ip, difference))
			return XDP_ABORTED;
	}
	if (plan->tunnel_checksum)
		write_tunnel_sum(xdp, &frame, plan->tunnel.ipv6);
	return bpf_redirect(plan->ifindex, 0);
}

INLINE enum outcome parse_tunnelled(const struct frame *frame, const struct node *node, struct packet *packet)
{
	enum outcome outcome = parse_frame(frame, vxlan_overhead(node->underlay_ipv6), packet);

	return outcome ?: ecn_survives(packet) ? HIT : MISS_tunnel_header;
}

SEC("xdp")
int shunt_xdp(struct xdp_md *xdp)
{
	const struct node *node = this_node();
	struct frame frame = frame_of_xdp(xdp);
	enum outcome outcome = NOT_VXLAN;
	struct packet packet = {};

	if (!node)
		return XDP_PASS;
	if (xdp->ingress_ifindex == node->uplink) {
		outcome = parse_vxlan(&frame, node, &packet, NULL);
		if (outcome == NOT_VXLAN && !node->uplink_shared)
			return XDP_PASS;
	}

	if (!switched_on()) {
		outcome = MISS_switched_off;
	} else if (outcome == NOT_VXLAN) {
		packet.key.input.ifindex = xdp->ingress_ifindex;
		outcome = parse_frame(&frame, 0, &packet);
	} else if (!outcome && packet.outer_checksum && tunnel_sum(xdp, node->underlay_ipv6) != 0xffff) {
		outcome = MISS_malformed;
	} else if (!outcome) {
		outcome = parse_tunnelled(&frame, node, &packet);
	}

	if (!outcome) {
		struct flow *flow;
		struct plan plan;

		outcome = look_up(node, &packet, &flow, &plan);
		if (!outcome) {
			__s32 change = packet.front - front_of(&plan, true);

			if (!change || !bpf_xdp_adjust_head(xdp, change)) {
				count_hit(flow, &plan, &packet);
				return forward_xdp(xdp, &plan, &packet);
			}
			outcome = MISS_no_headroom;
		}
	}
	miss(node, &packet, outcome);
	return XDP_PASS;
}
