/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Streams for a TCP connection that gets no lease, such as one that falls idle before its translation is known.
 * Conntrack sees all of it, but has had its window checks turned off for the others' sake and would believe a stray.
 *
 * Its segment is recognised on the way out by the numbers that no router changes. That never earns a lease.
 */
#pragma once

#include "predict.h"
#include "streams.h"

INLINE bool is_tcp_data(const struct packet *packet)
{
	return packet->key.tuple.protocol == IPPROTO_TCP && !is_tcp_control(packet);
}

/* No network has this key. */
INLINE void expect_segment(struct expected *expected, const struct packet *packet)
{
	*expected = (struct expected){ .network = 1ULL << 63 | packet->ack, .stamp = packet->stamp, .id = packet->id };
}

/* Notes a segment that has no stream, and says whether it did. */
INLINE bool follow_entering(const struct node *node, const struct packet *packet)
{
	const struct flow_key *key = &packet->key;
	const struct router_port *port;
	const struct attachment *input;
	const struct device *device;
	struct prediction prediction;
	struct mac_key destination;
	struct expected expected;

	if (!is_tcp_data(packet) || packet->hinted || stream_find(stream_tag(node, key, false)) != NO_STREAM)
		return false;
	input = attachment_at(&key->input, &device);
	if (!input)
		return false;
	__builtin_memset(&prediction, 0, sizeof(prediction));
	prediction.written = bpf_jiffies64();
	if (device)
		prediction.input_zone = device->zone;
	destination = mac_on(input->network, key->destination_mac);
	port = enter_router(&destination, &key->tuple, &prediction.hops);
	if (port)
		prediction.router_key = port->key;
	expect_segment(&expected, packet);
	return !note_write(node, &expected, key, &prediction);
}

INLINE void follow_sent(const struct node *node, const struct packet *sent)
{
	__u64 now = bpf_jiffies64();
	const struct device *device;
	struct prediction prediction;
	struct stream *stream;
	struct share *share;
	struct expected seen;
	struct flow_key key;
	struct note *note;
	__u32 index;

	if (!is_tcp_data(sent))
		return;
	expect_segment(&seen, sent);
	note = note_read(node, &seen, now, &key, &prediction);
	if (!note || !attachment_at(&sent->key.input, &device))
		return;
	note_spend(note);
	stream = streams_open(node, &key, sent, device, &index);
	if (!stream)
		return;
	stream->zone = prediction.input_zone;
	stream->router = prediction.router_key;
	/* The streams count against their sender as a lease would. */
	share = share_of(node, sender_of(node, &key), now);
	if (share)
		share->leases++;
}
