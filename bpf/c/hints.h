/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Hints. Conntrack may not know an opened connection, so a packet of one that takes OVS carries its role in its mark,
 * and OVS applies its own rules to that role. Any packet may need one, so the parser here reads what the other refuses.
 */
#pragma once

#include "open.h"

enum part { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

/* What an IP header and its extensions say besides the tuple. */
struct layer {
	/* Of what follows them. */
	__u32 offset;
	__u32 length;
	__u32 id;
	enum part part;
};

#define IP_MORE_FRAGMENTS 0x2000
#define IP_FRAGMENT_OFFSET 0x1fff
#define MAX_EXTENSIONS 8

INLINE bool read_ipv4(struct __sk_buff *skb, struct tuple *tuple, struct layer *layer)
{
	struct iphdr ip;
	__u16 fragment;

	if (bpf_skb_load_bytes(skb, layer->offset, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl < 5)
		return false;
	WORD(tuple->source, 0) = ip.saddr;
	WORD(tuple->destination, 0) = ip.daddr;
	tuple->protocol = ip.protocol;
	fragment = bpf_ntohs(ip.frag_off);
	layer->part = fragment & IP_FRAGMENT_OFFSET ? LATER_FRAGMENT : fragment & IP_MORE_FRAGMENTS ? FIRST_FRAGMENT : WHOLE;
	layer->id = ip.id;
	layer->offset += ip.ihl * 4;
	layer->length = bpf_ntohs(ip.tot_len) - ip.ihl * 4;
	return true;
}

INLINE bool read_ipv6(struct __sk_buff *skb, struct tuple *tuple, struct layer *layer)
{
	union {
		struct { __be32 version; __be16 length; __u8 next, hop_limit; } fixed;
		struct { __u8 next, size; __be16 fragment; __u32 id; } extension;
	} header;

	if (bpf_skb_load_bytes(skb, layer->offset, &header, sizeof(header)) ||
	    bpf_skb_load_bytes(skb, layer->offset + sizeof(header), tuple->source, 32))
		return false;
	tuple->protocol = header.fixed.next;
	layer->offset += sizeof(struct ipv6hdr);
	layer->length = bpf_ntohs(header.fixed.length);
	for (int i = 0; i < MAX_EXTENSIONS && layer->part != LATER_FRAGMENT; i++) {
		__u8 kind = tuple->protocol;
		__u32 size;

		if (kind != IPPROTO_HOPOPTS && kind != IPPROTO_ROUTING && kind != IPPROTO_DSTOPTS && kind != IPPROTO_FRAGMENT)
			break;
		if (bpf_skb_load_bytes(skb, layer->offset, &header, sizeof(header)))
			return false;
		size = sizeof(header) * (kind == IPPROTO_FRAGMENT ? 1 : header.extension.size + 1);
		if (kind == IPPROTO_FRAGMENT) {
			layer->id = header.extension.id;
			layer->part = bpf_ntohs(header.extension.fragment) >> 3 ? LATER_FRAGMENT : FIRST_FRAGMENT;
		}
		tuple->protocol = header.extension.next;
		layer->offset += size;
		layer->length -= size;
	}
	return true;
}

/* Reads the IP header at the layer's offset, which is of the tuple's version. */
__noinline bool read_ip(struct __sk_buff *skb, struct tuple *tuple, struct layer *layer)
{
	if (!tuple || !layer)
		return false;
	layer->part = WHOLE;
	return tuple->ipv6 ? read_ipv6(skb, tuple, layer) : read_ipv4(skb, tuple, layer);
}

INLINE bool read_outermost(struct __sk_buff *skb, struct tuple *tuple, struct layer *layer)
{
	layer->offset = ETH_HLEN;
	tuple->ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	return (tuple->ipv6 || skb->protocol == bpf_htons(ETH_P_IP)) && read_ip(skb, tuple, layer);
}

INLINE bool read_ports(struct __sk_buff *skb, const struct layer *layer, struct tuple *tuple)
{
	__be32 ports;

	if (!has_ports(tuple) || layer->part == LATER_FRAGMENT ||
	    bpf_skb_load_bytes(skb, layer->offset, &ports, sizeof(ports)))
		return false;
	PORTS(tuple) = bpf_ntohl(ports);
	return true;
}

/* Reads the rest of a TCP or UDP header, and says whether conntrack would find it well formed. */
INLINE bool read_transport(struct __sk_buff *skb, const struct layer *layer, struct packet *packet)
{
	struct tcphdr tcp;
	struct udphdr udp;

	if (packet->key.tuple.protocol == IPPROTO_UDP)
		return !bpf_skb_load_bytes(skb, layer->offset, &udp, sizeof(udp)) && bpf_ntohs(udp.len) >= sizeof(udp) &&
		       (layer->part != WHOLE || bpf_ntohs(udp.len) == layer->length);
	if (bpf_skb_load_bytes(skb, layer->offset, &tcp, sizeof(tcp)) || tcp.doff < sizeof(tcp) / 4 || tcp.doff * 4U > layer->length)
		return false;
	packet->stamp = tcp.seq;
	packet->ack = tcp.ack_seq;
	packet->window = tcp.window;
	packet->payload = layer->length - tcp.doff * 4;
	packet->tcp_flags = ((const __u8 *)&tcp)[13];
	return true;
}

INLINE bool is_icmp_error(struct __sk_buff *skb, const struct layer *layer, const struct tuple *tuple)
{
	/* Unreachable, source quench, redirect, time exceeded and parameter problem. */
	const __u32 errors = 1 << 3 | 1 << 4 | 1 << 5 | 1 << 11 | 1 << 12;
	__u8 type;

	if (layer->part != WHOLE || tuple->protocol != icmp_of(tuple->ipv6) ||
	    bpf_skb_load_bytes(skb, layer->offset, &type, sizeof(type)))
		return false;
	return tuple->ipv6 ? type < 128 : type < 32 && errors >> type & 1;
}

#define ICMP_HEADER_SIZE 8

/* Reads what an error quotes at the layer's offset, and says whether the error goes back to where that came from. */
INLINE bool read_quoted(struct __sk_buff *skb, const struct tuple *error, struct layer *layer, struct tuple *quoted)
{
	quoted->ipv6 = error->ipv6;
	return read_ip(skb, quoted, layer) && read_ports(skb, layer, quoted) && address_equal(quoted->source, error->destination);
}

/* A related packet passes no rule, so it must go back to where the packet that it quotes came from. */
__noinline enum role role_of_error(struct __sk_buff *skb, const struct tuple *error, __u32 offset, __u32 zone)
{
	struct layer layer = { .offset = offset + ICMP_HEADER_SIZE };
	struct tuple quoted = {};
	struct match match;

	if (!error || !read_quoted(skb, error, &layer, &quoted))
		return ROLE_UNKNOWN;
	return connection_find(connection_hash(zone, &quoted), zone, &quoted, coarse_time(), &match) ? ROLE_RELATED : ROLE_UNKNOWN;
}

/* Says whether an error is about a packet to its own sender. A port with a zone of its own knows of no others. */
__noinline bool is_own_error(struct __sk_buff *skb, const struct tuple *error, __u32 offset)
{
	struct layer layer = { .offset = offset + ICMP_HEADER_SIZE };
	struct tuple quoted = {};

	return error && read_quoted(skb, error, &layer, &quoted) && address_equal(quoted.destination, error->source);
}

/* Says whether a packet is for a local port that has no hooks. Replies from there would get no hints. */
INLINE bool leaves_the_hooks(__u64 network, const struct flow_key *key)
{
	struct mac_key destination = mac_on(network, key->destination_mac);
	const struct owner *owner = bpf_map_lookup_elem(&macs, &destination);

	return owner && (owner->kind == OWNER_SLOW || owner->kind == OWNER_ROUTER);
}

/* Where a packet has come from. */
enum origin { FROM_SEGMENT, FROM_PORT, FROM_SPOOFER, FROM_ROUTER };

/*
 * Returns the role of a TCP or UDP packet. One whose source seems spoofed changes no connection. It may be genuine, since
 * the maps lack a port's link-local address, so it is left to conntrack where that can keep the connection alive.
 */
__noinline enum role role_of_packet(const struct packet *packet, __u64 network, __u32 zone, enum origin origin, __u32 now)
{
	enum role role = ROLE_UNKNOWN;
	const struct tuple *tuple;
	struct match match;
	__u64 hash;
	bool found;

	if (!packet)
		return ROLE_UNKNOWN;
	tuple = &packet->key.tuple;
	hash = connection_hash(zone, tuple);
	found = connection_find(hash, zone, tuple, now, &match);
	if (found && origin == FROM_SPOOFER && !(match.status.flags & STATUS_HANDED_OVER))
		return (enum role)match.end;
	if (found && origin != FROM_SPOOFER) {
		bool leaving = origin == FROM_ROUTER || leaves_the_hooks(network, &packet->key);

		role = connection_follow(packet, hash, position_of(&match) | leaving * AT_LEAVING, now);
	}
	/* What arrives for a port gets its stamp only if OVS delivers it, so that a flood which OVS drops leaves none. */
	if (role == ROLE_UNKNOWN && tuple->protocol == IPPROTO_UDP && (origin == FROM_PORT || origin == FROM_SPOOFER || found))
		stamp_datagram(hash, now);
	/* It also keeps alive an entry that the hybrid firewall has marked as revoked, of which the table has only the stamp. */
	else if (role == ROLE_UNKNOWN && tuple->protocol == IPPROTO_UDP && opening_value.port_zones)
		renew_stamp(hash, now);
	if (origin != FROM_SPOOFER)
		note_if_detour(zone, tuple, now);
	return role;
}

/* A mark survives decapsulation, so one that looks like a hint may have been meant for the outer packet. */
INLINE void drop_hint(struct __sk_buff *skb)
{
	if ((skb->mark ^ opening_value.hint) <= ROLE_INVALID)
		skb->mark = 0;
}

/* Says whether a frame holds all of its packet, and an IPv4 header of size bytes has the right checksum. */
__noinline bool is_intact(struct __sk_buff *skb, __u32 size, __u32 length, bool ipv6)
{
	__u32 words[15] = {};
	__u64 sum = 0, bytes = size;

	if (ETH_HLEN + bytes + length > skb->len)
		return false;
	if (ipv6)
		return true;
	OPAQUE(bytes);
	if (bytes < sizeof(struct iphdr) || bytes > sizeof(words) || bpf_skb_load_bytes(skb, ETH_HLEN, words, bytes))
		return false;
	UNROLLED
	for (int i = 0; i < 15; i++)
		sum += words[i];
	return csum_fold(csum_carry(sum)) == 0xffff;
}

/* What follows an IP header. Conntrack would refuse a damaged packet, so that is of no connection. */
enum content { NOT_IP, TRANSPORT, ICMP_ERROR, OTHER_CONTENT };

/* Reads a frame into a packet that is blank but for its input. */
__noinline enum content read_frame(struct __sk_buff *skb, struct packet *packet, struct layer *layer)
{
	if (!packet || !layer || !read_outermost(skb, &packet->key.tuple, layer) ||
	    bpf_skb_load_bytes(skb, 0, packet->key.destination_mac, 2 * ETH_ALEN))
		return NOT_IP;
	/* Conntrack goes by a datagram's own length, if IP claims more than there is. */
	if (packet->key.tuple.protocol == IPPROTO_UDP && layer->part == WHOLE && layer->length <= 0xffff)
		layer->length = MIN(layer->length, skb->len - layer->offset);
	if (!is_intact(skb, layer->offset - ETH_HLEN, layer->length, packet->key.tuple.ipv6))
		return OTHER_CONTENT;
	if (read_ports(skb, layer, &packet->key.tuple) && read_transport(skb, layer, packet))
		return TRANSPORT;
	return is_icmp_error(skb, layer, &packet->key.tuple) ? ICMP_ERROR : OTHER_CONTENT;
}

/* Gives a packet its hint for the ports of a network, and says whether it has one. */
INLINE bool hint(struct __sk_buff *skb, const struct packet *packet, const struct layer *layer, enum content content,
		 __u64 network, __u32 zone, enum origin origin, __u32 now)
{
	enum role role = ROLE_UNKNOWN;

	if (content == TRANSPORT)
		role = role_of_packet(packet, network, zone, origin, now);
	else if (content == ICMP_ERROR)
		role = role_of_error(skb, &packet->key.tuple, layer->offset, zone);
	if (layer->part != WHOLE)
		role = role_of_fragment(&packet->key.tuple, zone, layer->id, layer->part == FIRST_FRAGMENT ? role : ROLE_RELATED);
	if (role == ROLE_UNKNOWN)
		return false;
	skb->mark = opening_value.hint | role;
	return true;
}

/* Hints a packet at an input hook. It is the parsed one in work, or else work's other has its input and no more. */
__noinline bool hint_input(struct __sk_buff *skb, bool parsed)
{
	struct work *work = my_work();
	enum origin origin = FROM_SEGMENT;
	enum content content = TRANSPORT;
	const struct attachment *input;
	const struct device *device;
	struct layer layer = {};
	struct packet *packet;

	if (!work || opening_value.dormant)
		return false;
	packet = parsed ? &work->packet : &work->other;
	if (!parsed)
		content = read_frame(skb, packet, &layer);
	if (content == NOT_IP)
		return false;
	input = attachment_at(&packet->key.input, &device);
	if (!input || !input->zone)
		return false;
	if (content == ICMP_ERROR && opening_value.port_zones && device && device->zone.id && !is_own_error(skb, &packet->key.tuple, layer.offset))
		return false;
	if (device)
		origin = device->any_source || device_owns_source(device, &packet->key) ? FROM_PORT : FROM_SPOOFER;
	if (!hint(skb, packet, &layer, content, input->network, input->zone, origin, time_in(work, bpf_jiffies64())))
		return false;
	/* Conntrack would have cut off whatever follows the packet. */
	if (!parsed && content != OTHER_CONTENT && layer.offset + layer.length < skb->len)
		bpf_skb_change_tail(skb, layer.offset + layer.length, 0);
	return true;
}

/* Stamps a datagram that is delivered by a device, if that is a port. */
__noinline int stamp_delivered(__u32 ifindex, __u32 vlan_tag, const struct tuple *tuple)
{
	const struct device *device = device_at(key_on(ifindex, vlan_tag));
	struct work *work = my_work();

	if (tuple && device && work)
		stamp_datagram(connection_hash(device->attachment.zone, tuple), time_in(work, bpf_jiffies64()));
	return 0;
}
