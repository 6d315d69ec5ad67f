/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Opening. A path's lease says how packets get from one end to the other, but not which of them may. The ports at its
 * ends say that by their rules, once for each connection and generation.
 */
#pragma once

#include "fragments.h"
#include "portzones.h"
#include "predict.h"
#include "rules.h"
#include "stamps.h"
#include "track.h"
#include "work.h"

enum permission {
	DENIED,
	ALLOWED_ONCE,
	/* For both directions of the connection, until the port's generation changes. */
	ALLOWED,
};

/* How a port stands to a packet. */
enum { AS_SENDER = 1, AS_REPLY = 2 };

/*
 * Asks a filtered port about a packet. at has its ifindex, and above that its VLAN tag. A port's connections have one of
 * its own addresses at its end.
 */
__noinline enum permission port_permits(const struct packet *packet, __u64 at, __u32 slot, __u32 zone, __u32 as)
{
	const struct device *device = device_at(key_on(at, at >> 32));
	bool sends = as & AS_SENDER, stateful, several_macs, replies;
	const struct tuple *tuple;
	__u32 policy;

	if (!packet || !device || device->attachment.zone != zone)
		return DENIED;
	tuple = &packet->key.tuple;
	if (!device_owns(device, sends ? packet->key.source_mac : packet->key.destination_mac,
			 sends ? tuple->source : tuple->destination, tuple->ipv6))
		return DENIED;
	policy = READ_ONCE(device->policy);
	stateful = device->zone.id;
	several_macs = device->several_macs;
	/* The kernel may have given the element to another device meanwhile. */
	if (READ_ONCE(device->attachment.slot) != slot)
		return DENIED;
	replies = stateful && as & AS_REPLY;
	if (!policy_allows(policy, sends != replies, tuple, replies ? tuple->source_port : tuple->destination_port,
			   sends ? tuple->destination : tuple->source))
		return DENIED;
	/* A connection's key has no MACs, so it cannot vouch for a port that may pair the address with a wrong one. */
	return stateful && !several_macs ? ALLOWED : ALLOWED_ONCE;
}

/* The same, but a port is not asked twice under one generation about the same service and the same two addresses. */
INLINE enum permission port_has_permitted(const struct packet *packet, __u64 at, const struct slot_generation *port, __u16 zone, __u32 as)
{
	const struct tuple *tuple = &packet->key.tuple;
	__u64 service = as & AS_REPLY ? tuple->source_port : tuple->destination_port, hash, *kept;
	struct work *work = my_work();
	enum permission permission;

	hash = mix(mix(this_node()->seed, port->generation | (__u64)kind_of(zone, tuple) << 32), service | as << 16);
	hash = mix(mix(hash, WORD(tuple->source, 0)), WORD(tuple->destination, 0));
	if (tuple->ipv6)
		hash = mix(mix(hash, WORD(tuple->source, 1)), WORD(tuple->destination, 1));
	if (!work)
		return DENIED;
	kept = &work->permissions[hash % KEPT_PERMISSIONS];
	if (*kept == hash)
		return ALLOWED;
	permission = port_permits(packet, at, port->slot, zone, as);
	if (permission == ALLOWED && port->generation)
		*kept = hash;
	return permission;
}

/* The bits of ask_ports: the packet may pass, and the input's and the output's answer lasts. */
enum { PASSES = 1, INPUT_LASTS = 2, OUTPUT_LASTS = 4 };

INLINE __u32 ask_ports(const struct packet *packet, const struct plan *plan, __u16 zone, __u32 checks, bool reply)
{
	enum permission input = ALLOWED, output = ALLOWED;

	if (UNLIKELY(opening_value.port_zones) && checks & CHECK_CONNECTION && !addresses_name_zones(packet, plan, zone, checks))
		return 0;
	if (checks & CHECK_INPUT)
		input = port_has_permitted(packet, WORD(&packet->key.input, 0), &plan->input, zone, AS_SENDER | reply * AS_REPLY);
	if (input != DENIED && checks & CHECK_OUTPUT)
		output = port_has_permitted(packet, plan->ifindex | (__u64)plan->vlan_tag << 32, &plan->output, zone, reply * AS_REPLY);
	if (input == DENIED || output == DENIED)
		return 0;
	return PASSES | (input == ALLOWED) * INPUT_LASTS | (output == ALLOWED) * OUTPUT_LASTS;
}

/* The ends that a connection's entry speaks for: both of a switched path, or the one of a routed path that is asked. */
#define BOTH_ENDS (CHECK_INPUT | CHECK_OUTPUT)

INLINE bool is_vouched_for(const struct connection *connection, __u64 end, const struct plan *plan, __u32 ends)
{
	return (!(ends & CHECK_INPUT) || connection->generation[end] == plan->input.generation) &&
	       (!(ends & CHECK_OUTPUT) || connection->generation[end ^ 1] == plan->output.generation);
}

INLINE void vouch_for(struct connection *connection, __u64 end, const struct plan *plan, __u32 ends, __u32 answers)
{
	if (ends & CHECK_INPUT)
		connection->generation[end] = answers & INPUT_LASTS ? plan->input.generation : 0;
	if (ends & CHECK_OUTPUT)
		connection->generation[end ^ 1] = answers & OUTPUT_LASTS ? plan->output.generation : 0;
}

INLINE void count_on(struct connection *connection, __u64 end, const struct packet *packet)
{
	connection->packets[end]++;
	connection->bytes[end] += ETH_HLEN + packet->length;
}

/* Says whether a packet is the first of a connection, as far as anyone can tell, and all of its replies will be seen. */
__noinline bool may_open(const struct packet *packet, __u64 hash, __u32 zone, __u32 now, bool from_filtered)
{
	const struct zone_state *state = zone_at(zone);
	struct bucket *bucket = bucket_of(hash);
	const struct tuple *tuple;

	if (!packet || !state || !bucket || READ_ONCE(state->ready_in) != READ_ONCE(state->epoch) + 1)
		return false;
	tuple = &packet->key.tuple;
	if (tuple->protocol == IPPROTO_TCP ? control_flags(packet) != TCP_SYN : !fragments_have_room(now))
		return false;
	if ((tuple->protocol == IPPROTO_UDP || state->has_taken_ports) && is_stamped(datagram_stamp(bucket, hash), hash, now))
		return false;
	if (address_equal(tuple->source, tuple->destination))
		return false;
	return !state->has_detour || !from_filtered || answers_are_heard(zone, tuple, now);
}

/* Makes the entry for a packet that may open, and says whether there was room. ends has its two generations. */
__noinline bool connection_open(const struct packet *packet, __u64 hash, __u32 zone, __u64 ends, __u32 now)
{
	struct zone_state *state = zone_at(zone);
	struct connection *connection = NULL;
	struct status *at = NULL;
	bool tcp;

	if (!packet || !state)
		return false;
	if (READ_ONCE(state->untracked) < READ_ONCE(opening_value.quota))
		connection = connection_claim(hash, zone, &packet->key.tuple, now, &at);
	if (!connection)
		return false;
	WORD(connection->generation, 0) = ends;
	count_on(connection, OPENER, packet);
	tcp = packet->key.tuple.protocol == IPPROTO_TCP;
	if (tcp)
		take_syn(connection, packet);
	state->opened++;
	__sync_fetch_and_add(&state->untracked, 1);
	connection_publish(at, (struct status){ .seen = now, .tag = tag_of(hash), .state = tcp ? STATE_SYN_SENT : STATE_UDP_UNREPLIED });
	/* TCP is handed over even if it falls silent, and only the agent can notice that. */
	if (tcp)
		mark_due(hash, zone);
	state->newest = hash & bucket_mask;
	return true;
}

/* Returns made. A connection has opened when the last of its entries is made. */
INLINE bool count_opening(bool made, bool last)
{
	struct counters *counted = my_counters();

	if (counted) {
		counted->opened += made && last;
		counted->table_full += !made;
	}
	return made;
}

INLINE void note_if_detour(__u32 zone, const struct tuple *tuple, __u32 now)
{
	const struct zone_state *state = zone_at(zone);

	if (state && state->has_detour)
		note_heard(pair_hash(zone, tuple->source, tuple->destination, tuple->ipv6), now);
}

/* Says whether a packet that has found this connection, or none, would begin a new one. */
INLINE bool is_first(const struct packet *packet, const struct connection *connection, const struct match *match)
{
	return !connection || (control_flags(packet) == TCP_SYN && is_done(match->status));
}

/*
 * Says whether the ports of one network let a packet take the path in work, where its connection has not said so
 * already: it is the first, meets a port whose rules have changed, or is routed. If they do, the result has CHECK_PATH,
 * and the check of each port for which the packet begins a connection.
 */
__noinline __u32 ports_admit(const struct packet *packet, __u32 zone, __u32 checks, bool opens)
{
	const struct work *work = my_work();
	__u32 now, ends, answers = 0, begun = 0;
	struct connection *connection;
	const struct plan *plan;
	struct match match;
	__u64 hash, end;

	if (!packet || !work)
		return 0;
	plan = &work->plan;
	if (!(checks & CHECK_CONNECTION)) {
		if (control_flags(packet) == TCP_SYN)
			begun = checks & BOTH_ENDS;
		return ask_ports(packet, plan, zone, checks, false) ? CHECK_PATH | begun : 0;
	}
	now = work->time;
	ends = plan->hops ? checks : BOTH_ENDS;
	hash = connection_hash(zone, &packet->key.tuple);
	connection = connection_find(hash, zone, &packet->key.tuple, now, &match);
	if (is_first(packet, connection, &match)) {
		struct connection first = {};

		if (!opens || !may_open(packet, hash, zone, now, checks & CHECK_INPUT))
			return 0;
		answers = ask_ports(packet, plan, zone, checks, false);
		vouch_for(&first, OPENER, plan, ends, answers);
		if (!answers ||
		    !count_opening(connection_open(packet, hash, zone, WORD(first.generation, 0), now), !(plan->checks & CHECK_ROUTER)))
			return 0;
		begun = checks & BOTH_ENDS;
	} else {
		/* A routed connection that conntrack has is better off with leases of its own, which check less. */
		if (plan->hops && match.status.flags & STATUS_HANDED_OVER)
			return 0;
		end = match.end & 1;
		if (!is_vouched_for(connection, end, plan, ends)) {
			answers = ask_ports(packet, plan, zone, checks, end);
			if (!answers)
				return 0;
			vouch_for(connection, end, plan, ends, answers);
		}
		if (connection_follow(packet, hash, position_of(&match), now) > ROLE_REPLY) {
			/* The entry may have gone to another connection while the ports were asked. */
			if (answers)
				vouch_for(connection, end, plan, ends, 0);
			return 0;
		}
		count_on(connection, end, packet);
	}
	note_if_detour(zone, &packet->key.tuple, now);
	return CHECK_PATH | begun;
}

/*
 * Does what the router's conntrack would, with a packet as it is on the router's inner side. source and destination are
 * the floating IPs that stand for its addresses outside. Once the router has seen a packet, it has to see the rest.
 */
__noinline bool router_admits(const struct packet *packet, __u32 zone, __be32 source, __be32 destination, bool opens)
{
	const struct work *work = my_work();
	struct connection *connection;
	struct match match;
	__u64 hash, end;
	__u32 now;

	if (!packet || !work)
		return false;
	now = work->time;
	hash = connection_hash(zone, &packet->key.tuple);
	connection = connection_find(hash, zone, &packet->key.tuple, now, &match);
	if (is_first(packet, connection, &match))
		return opens && may_open(packet, hash, zone, now, false) && !was_heard(syn_hash(hash, packet), now) &&
		       count_opening(connection_open(packet, hash, zone, source | (__u64)destination << 32, now), true);
	end = match.end & 1;
	if (match.status.flags & STATUS_TRACKED || connection->floating_ip[end] != source ||
	    connection->floating_ip[end ^ 1] != destination || connection_follow(packet, hash, position_of(&match), now) > ROLE_REPLY)
		return false;
	count_on(connection, end, packet);
	return true;
}

/* Makes the packet that a router would send on, as far as rules and connections go. */
INLINE void route_packet(struct packet *out, const struct packet *in, const struct plan *plan)
{
	*out = *in;
	macs_copy(out->key.destination_mac, plan->rewrite.destination_mac);
	if (!in->key.tuple.ipv6) {
		IP(out->key.tuple.source) = IP(plan->rewrite.ends.source);
		IP(out->key.tuple.destination) = IP(plan->rewrite.ends.destination);
	}
}

/* Is ports_admit, but adds the ports for which the packet begins a connection to begun. */
INLINE bool admit_at(const struct packet *packet, __u32 zone, __u32 checks, bool opens, __u32 *begun)
{
	__u32 result = ports_admit(packet, zone, checks, opens);

	*begun |= result & BOTH_ENDS;
	return result;
}

/* Asks the ports at both ends of a routed path about the packet in work, before and after the router. */
INLINE bool ends_admit(const struct work *work, bool opens, __u32 *begun)
{
	const struct rewrite *rewrite = &work->plan.rewrite;

	return (rewrite->input_checks == CHECK_PATH || admit_at(&work->packet, work->zones.input, rewrite->input_checks, opens, begun)) &&
	       (rewrite->output_checks == CHECK_PATH || admit_at(&work->other, work->zones.output, rewrite->output_checks, opens, begun));
}

/* Says whether a router's zone lacks the connection of a datagram, as that is on the router's inner side. */
__noinline bool is_first_datagram(const struct packet *packet, __u32 zone, __u32 now)
{
	struct match match;

	return packet && packet->key.tuple.protocol == IPPROTO_UDP &&
	       !connection_find(connection_hash(zone, &packet->key.tuple), zone, &packet->key.tuple, now, &match);
}

/* Says whether a router's rules let the packet in work open. They come first, so that no port hears of what they refuse. */
INLINE bool rules_let_open(const struct work *work, const struct packet *inner, __u32 zone)
{
	if (LIKELY(!work->plan.rewrite.filters && !(work->plan.checks & CHECK_EXCLUSIONS)))
		return true;
	return (control_flags(inner) == TCP_SYN || is_first_datagram(inner, zone, work->time)) &&
	       filters_admit(&work->plan, &work->packet.key.tuple, &work->other.key.tuple);
}

/*
 * Asks all who are on a routed path. Each keeps its own entry, so one that has opened does no harm if the next refuses.
 * The path is renewed by a connection that goes to conntrack from the start, which spares the router a pick-up.
 */
INLINE bool admit_routed(struct work *work, __u32 *begun)
{
	const struct packet *in = &work->packet, *out = &work->other;
	__u32 zone = FIRST_ROUTER_ZONE + work->plan.rewrite.router.slot;
	__be32 source = 0, destination = 0;
	bool opens;

	route_packet(&work->other, in, &work->plan);
	opens = !work->renewal_due && rules_let_open(work, IP(in->key.tuple.source) == IP(out->key.tuple.source) ? out : in, zone);
	if (!ends_admit(work, opens, begun))
		return false;
	if (!(work->plan.checks & CHECK_ROUTER))
		return true;
	if (IP(in->key.tuple.source) != IP(out->key.tuple.source))
		source = IP(out->key.tuple.source);
	if (IP(in->key.tuple.destination) != IP(out->key.tuple.destination))
		destination = IP(in->key.tuple.destination);
	return router_admits(source ? in : out, zone, source, destination, opens);
}

/* Says whether the packet in work may take the path there. */
INLINE bool admit(struct work *work, __u32 *begun)
{
	if (work->plan.hops)
		return admit_routed(work, begun);
	return admit_at(&work->packet, work->zones.input, work->plan.checks, true, begun);
}

/* The "packet" that shunt_import is given. */
struct import {
	/* The kernel reads these bytes as an Ethernet header. */
	__u8 zero[16];
	struct tuple tuple;
	struct status status;
	__u32 zone;
	__u32 tracked_until;
};

/* A program that is never attached. The agent test-runs it for each UDP connection that conntrack has. */
SEC("tc")
int shunt_import(struct __sk_buff *skb)
{
	struct connection *connection;
	__u32 now = coarse_time();
	struct status *at = NULL;
	struct import import;
	struct match match;
	__u64 hash;

	if (bpf_skb_load_bytes(skb, 0, &import, sizeof(import)))
		return false;
	hash = connection_hash(import.zone, &import.tuple);
	if (connection_find(hash, import.zone, &import.tuple, now, &match))
		return true;
	stamp_datagram(hash, now);
	if (import.status.state == STATE_FREE || is_for_a_service_port(&import.tuple))
		return true;
	connection = connection_claim(hash, import.zone, &import.tuple, now, &at);
	if (!connection)
		return true;
	connection->tracked_until = import.tracked_until;
	import.status.tag = tag_of(hash);
	connection_publish(at, import.status);
	return true;
}
