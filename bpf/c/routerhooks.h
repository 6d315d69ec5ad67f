/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The hooks on a router's devices, inside its namespace. They let any packet of an opened connection take the router,
 * whose conntrack may not know it yet. The router's own rules still translate the packet, and have the last word.
 *
 * Conntrack picks a connection up from any datagram or plain ACK, and a floating IP is the same whichever end it takes
 * for the opener. It finds any other segment invalid, which then skips NAT: the fixed address would leak, or the router
 * would answer with an RST. So such a segment crosses the router disguised as an ACK. An ICMP error is invalid too, and
 * is translated here. On the way out, a packet for a local port gets its hint.
 *
 * A firewall would take a reply for a new connection, or find it invalid. So such packets and errors cross a router that
 * has one with a mark, which its rules accept as they would an established connection.
 */
#pragma once

#include "follow.h"
#include "hints.h"
#include "natbind.h"

INLINE bool is_used(const struct zone_state *state)
{
	return READ_ONCE(state->opened) != READ_ONCE(state->released);
}

/* The lower half of that mark. The router's rules use the upper one for address scopes. */
enum router_mark { MARK_OPENED = 0x2b6d };

INLINE bool is_filtered(const struct __sk_buff *skb)
{
	const struct zone_state *state = zone_of_router(skb);

	return state && state->filtered;
}

/* The mark holds only within one router. */
INLINE void drop_opened_mark(struct __sk_buff *skb)
{
	if ((__u16)skb->mark == MARK_OPENED)
		skb->mark ^= MARK_OPENED;
}

/* Replaces the flags of the TCP header at offset. */
INLINE void set_tcp_flags(struct __sk_buff *skb, __u32 offset, __u8 flags)
{
	const __u32 at = offset + 12;
	__u16 before, after;

	if (bpf_skb_load_bytes(skb, at, &before, sizeof(before)))
		return;
	after = (before & 0xff) | flags << 8;
	if (!bpf_skb_store_bytes(skb, at, &after, sizeof(after), 0))
		bpf_l4_csum_replace(skb, offset + offsetof(struct tcphdr, check), before, after, sizeof(after));
}

INLINE void disguise(struct __sk_buff *skb, const struct packet *packet, __u32 offset)
{
	skb->tc_index = DISGUISED | packet->tcp_flags;
	set_tcp_flags(skb, offset, TCP_ACK);
}

INLINE bool is_disguised(__u32 index)
{
	return (index & ~0xff) == DISGUISED;
}

/* With a lease, a flow would be out of its entry's sight before the agent has read that. A silent one reads nothing. */
INLINE void refuse_lease(struct __sk_buff *skb, __u32 now)
{
	if (is_granted(&opening_value.routed_until, now))
		skb->tc_index = UNNOTED;
}

/* Replaces the address at field in the IPv4 header at offset. */
INLINE void set_address(struct __sk_buff *skb, __u32 offset, __u32 field, __be32 before, __be32 after)
{
	if (!bpf_skb_store_bytes(skb, offset + field, &after, sizeof(after), 0))
		bpf_l3_csum_replace(skb, offset + offsetof(struct iphdr, check), before, after, sizeof(after));
}

/* Updates the checksum of the TCP or UDP header that an error quotes, if it quotes that much, for another address. */
INLINE void update_quoted_checksum(struct __sk_buff *skb, __u32 icmp, __u32 transport, __u8 protocol, __be32 before, __be32 after)
{
	__u32 at = transport + (protocol == IPPROTO_TCP ? offsetof(struct tcphdr, check) : offsetof(struct udphdr, check));
	__u16 old, new;

	if (bpf_skb_load_bytes(skb, at, &old, sizeof(old)) || (protocol == IPPROTO_UDP && !old))
		return;
	new = (__u16)~csum_fold((__u64)(__u16)~old + (__u32)~before + after) ?: 0xffff;
	if (!bpf_skb_store_bytes(skb, at, &new, sizeof(new), 0))
		bpf_l4_csum_replace(skb, icmp + 2, old, new, sizeof(new));
}

/* Says whether the ICMP error at offset, on the gateway's device, is about an opened connection of a floating IP, and translates it if so. */
__noinline bool translate_error(struct __sk_buff *skb, const struct tuple *error, __u32 offset, bool inward)
{
	const __u32 source = offsetof(struct iphdr, saddr), destination = offsetof(struct iphdr, daddr);
	struct layer layer = { .offset = offset + ICMP_HEADER_SIZE };
	__u32 zone = skb->cb[DEVICE_ZONE];
	const struct connection *connection;
	struct tuple quoted = {};
	__be32 before, after;
	struct match match;

	if (!error || error->ipv6 || !read_quoted(skb, error, &layer, &quoted))
		return false;
	before = IP(inward ? quoted.source : quoted.destination);
	if (inward && !translate(zone - FIRST_ROUTER_ZONE, NAT_DESTINATION, quoted.source))
		return false;
	connection = connection_find(connection_hash(zone, &quoted), zone, &quoted, coarse_time(), &match);
	if (!connection)
		return false;
	/* Of the quoted packet's sender if the error comes in, and of its receiver if that goes out. */
	after = WORD(connection->floating_ip, 0) >> (inward == (match.end == OPENER) ? 0 : 32);
	if (!after)
		return false;
	if (inward)
		after = IP(quoted.source);
	set_address(skb, ETH_HLEN, inward ? destination : source, IP(inward ? error->destination : error->source), after);
	set_address(skb, offset + ICMP_HEADER_SIZE, inward ? source : destination, before, after);
	update_quoted_checksum(skb, offset, layer.offset, quoted.protocol, before, after);
	return true;
}

/* Sees to an ICMP error that enters a router. */
INLINE void follow_error(struct __sk_buff *skb, const struct tuple *error, __u32 offset, bool filtered)
{
	bool related;

	if (skb->cb[DEVICE_IS_GATEWAY] && !error->ipv6)
		related = translate_error(skb, error, offset, true);
	else
		related = filtered && role_of_error(skb, error, offset, skb->cb[DEVICE_ZONE]) == ROLE_RELATED;
	if (related && filtered)
		skb->mark = MARK_OPENED;
}

/* Says whether a packet from outside is for the fixed address of a floating IP, whose answers are then not translated. */
INLINE bool bypasses_floating_ip(__u32 zone, const struct tuple *tuple)
{
	__be32 address = IP(tuple->destination);

	return translate(zone - FIRST_ROUTER_ZONE, NAT_SOURCE, (__u8 *)&address);
}

/* Applies a TCP or UDP packet that enters a router to its connection. offset is that of its transport header. */
__noinline int follow_into_router(struct __sk_buff *skb, struct packet *packet, __u32 offset, __u32 now)
{
	bool from_outside, inward, udp;
	const struct connection *connection;
	__u32 zone = skb->cb[DEVICE_ZONE];
	struct bucket *bucket;
	struct match match = {};
	struct tuple *tuple;
	__u64 hash;

	if (!packet)
		return 0;
	tuple = &packet->key.tuple;
	udp = tuple->protocol == IPPROTO_UDP;
	from_outside = skb->cb[DEVICE_IS_GATEWAY] && !tuple->ipv6;
	inward = from_outside && translate(zone - FIRST_ROUTER_ZONE, NAT_DESTINATION, tuple->destination);
	hash = connection_hash(zone, tuple);
	bucket = bucket_of(hash);
	connection = connection_find(hash, zone, tuple, now, &match);
	/* These flows stay with conntrack: one that has left its path, and those that a floating IP would get wrong. */
	if (udp && bucket && (connection || is_stamped(datagram_stamp(bucket, hash), hash, now) ||
			      (from_outside && !inward && bypasses_floating_ip(zone, tuple))))
		stamp(datagram_stamp(bucket, hash), hash, now);
	if (!connection || (from_outside && !inward) ||
	    connection_follow(packet, hash, position_of(&match) | AT_ENTERING, now) > ROLE_REPLY) {
		/* A SYN that comes again has gone unanswered, and its entry would refuse the next that is disguised. */
		if (control_flags(packet) == TCP_SYN)
			note_heard(was_heard(syn_hash(hash, packet), now) ? hash : syn_hash(hash, packet), now);
		return 0;
	}

	refuse_lease(skb, now);
	/* Conntrack has a bound connection from its start. */
	if (!(match.status.flags & STATUS_BOUND) && is_filtered(skb))
		skb->mark = MARK_OPENED;
	if (is_tcp_control(packet) && WORD(connection->floating_ip, 0))
		disguise(skb, packet, offset);
	return 0;
}

SEC("tc")
int shunt_router_in(struct __sk_buff *skb)
{
	const struct zone_state *state = zone_of_router(skb);
	bool watched = watch_entering(skb);
	struct work *work = blank_work();
	struct layer layer = {};
	enum content content;

	drop_opened_mark(skb);
	if (!state || !work)
		return TC_PASS;
	content = read_frame(skb, &work->packet, &layer);
	if (content == TRANSPORT && (is_used(state) || !is_tcp_data(&work->packet)))
		follow_into_router(skb, &work->packet, layer.offset, time_in(work, bpf_jiffies64()));
	else if (content == ICMP_ERROR)
		follow_error(skb, &work->packet.key.tuple, layer.offset, state->filtered);
	if (content != TRANSPORT || !watched || is_disguised(skb->tc_index))
		return TC_PASS;
	work->entered.binds = was_admitted(&work->packet, skb->cb[DEVICE_ZONE], time_in(work, bpf_jiffies64()));
	if (work->entered.binds || resets_binding(work, skb->cb[DEVICE_ZONE]))
		disguise(skb, &work->packet, layer.offset);
	return TC_PASS;
}

/*
 * An unanswered SYN of an earlier connection can have left an entry that refuses even an ACK. Says whether a segment on its
 * way out of the gateway comes of that: it has its fixed address still, or is the router's own RST. Dropping it costs
 * the connection a retransmission, by when the agent has set the entry right.
 */
__noinline bool is_mistreated(struct __sk_buff *skb, const struct packet *packet, __u32 now)
{
	__u32 zone = skb->cb[DEVICE_ZONE];
	const struct connection *connection;
	struct tuple tuple;
	struct match match;

	if (!packet || packet->key.tuple.protocol != IPPROTO_TCP)
		return false;
	tuple = packet->key.tuple;
	if (!skb->ingress_ifindex && packet->tcp_flags & TCP_RST)
		translate(zone - FIRST_ROUTER_ZONE, NAT_DESTINATION, tuple.source);
	connection = connection_find(connection_hash(zone, &tuple), zone, &tuple, now, &match);
	return connection && WORD(connection->floating_ip, 0) && match.status.flags & STATUS_PICKED_UP;
}

/* Stamps a datagram that a firewall has let through, so that its answer opens no connection backwards. */
__noinline int stamp_forwarded(struct __sk_buff *skb, const struct packet *packet, __u32 now)
{
	__u32 zone = skb->cb[DEVICE_ZONE];
	struct tuple tuple;

	if (!packet)
		return 0;
	tuple = packet->key.tuple;
	if (!skb->cb[DEVICE_IS_GATEWAY] || tuple.ipv6 || translate(zone - FIRST_ROUTER_ZONE, NAT_DESTINATION, tuple.source))
		stamp_datagram(connection_hash(zone, &tuple), now);
	return 0;
}

/* Returns the zone of the local port that a frame is for, or zero. */
INLINE __u32 zone_of_receiver(__u64 network, const struct flow_key *key)
{
	struct mac_key destination = mac_on(network, key->destination_mac);
	const struct owner *owner = network ? bpf_map_lookup_elem(&macs, &destination) : NULL;
	const struct device *device = owner && owner->kind == OWNER_DEVICE ? bpf_map_lookup_elem(&devices, &owner->device) : NULL;

	return device && device->attachment.network == network ? device->attachment.zone : 0;
}

/*
 * Does what SNAT and port forwarding call for, with the packet in work as it leaves. Says whether it may: a disguised SYN
 * must be bound. If it has met the entry of an unanswered one, it has its fixed address still. It passes when it is sent
 * again, without a disguise.
 */
__noinline bool follow_translated(struct __sk_buff *skb, enum content content, __u32 now)
{
	enum sighting sighting = watch_leaving(skb);
	struct work *work = my_work();

	if (!work || !sighting || content != TRANSPORT || work->packet.key.tuple.protocol != IPPROTO_TCP)
		return true;
	if (sighting == UNCHANGED)
		return !work->entered.binds;
	if (work->entered.binds && !bind_connection())
		return false;
	if (!work->entered.binds && work->entered.from_gateway && is_bound(&work->packet, skb->cb[DEVICE_ZONE], now, true))
		refuse_lease(skb, now);
	if (work->entered.from_gateway && control_flags(&work->packet) == TCP_SYN)
		note_forwarding(&work->entered.translation);
	return true;
}

SEC("tc")
int shunt_router_out(struct __sk_buff *skb)
{
	__u64 network = skb->cb[DEVICE_NETWORK_LOW] | (__u64)skb->cb[DEVICE_NETWORK_HIGH] << 32;
	struct work *work = blank_work();
	__u32 index = skb->tc_index, zone, now;
	const struct zone_state *state;
	struct layer layer = {};
	enum content content;

	drop_opened_mark(skb);
	if (!work)
		return TC_PASS;
	content = read_frame(skb, &work->packet, &layer);
	if (is_disguised(index)) {
		skb->tc_index = UNNOTED;
		/* Every fragment has the packet's tc_index. */
		if (content == TRANSPORT && work->packet.key.tuple.protocol == IPPROTO_TCP)
			set_tcp_flags(skb, layer.offset, work->packet.tcp_flags = index);
	}
	now = time_in(work, bpf_jiffies64());
	if (!follow_translated(skb, content, now))
		return TC_ACT_SHOT;
	if (content == TRANSPORT && work->packet.key.tuple.protocol == IPPROTO_UDP && is_filtered(skb))
		stamp_forwarded(skb, &work->packet, now);
	state = skb->cb[DEVICE_IS_GATEWAY] ? zone_of_router(skb) : NULL;
	if (state && is_used(state)) {
		if (content == ICMP_ERROR)
			translate_error(skb, &work->packet.key.tuple, layer.offset, false);
		else if (content == TRANSPORT && is_mistreated(skb, &work->packet, now))
			return TC_ACT_SHOT;
	}
	zone = content == NOT_IP ? 0 : zone_of_receiver(network, &work->packet.key);
	if (zone && hint(skb, &work->packet, &layer, content, network, zone, FROM_ROUTER, now))
		skb->tc_index = UNNOTED;
	return TC_PASS;
}
