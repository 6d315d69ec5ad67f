/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Predicting, from the compiled maps, what the slow path will make of a packet if it lets it through. */
#pragma once

#include "filters.h"
#include "meters.h"
#include "note.h"
#include "work.h"

enum { PORT_FTP = 21, PORT_DHCP_SERVER = 67, PORT_TFTP = 69, PORT_DHCP6_CLIENT = 546, PORT_DHCP6_SERVER = 547 };

/* What is left to do for a packet that takes the slow path. */
enum miss_action {
	/* Only count it against its port. */
	ACTION_TALLY,
	/* Also learn where its source MAC is. */
	ACTION_LEARN,
	ACTION_NOTE,
	/* There is no packet: predict, but count and write nothing. */
	ACTION_EXPLAIN,
};

/* DHCP, and the two protocols whose payload OVS's own conntrack can read. */
INLINE bool is_service_port(__u16 port)
{
	return port == PORT_FTP || (port >= PORT_DHCP_SERVER && port <= PORT_TFTP) ||
	       (port >= PORT_DHCP6_CLIENT && port <= PORT_DHCP6_SERVER);
}

INLINE bool is_for_a_service_port(const struct tuple *tuple)
{
	return (is_service_port(tuple->source_port) || is_service_port(tuple->destination_port)) && has_ports(tuple);
}

INLINE bool is_further_source(const struct attachment *port, const __u8 *mac, const __u8 *address, bool ipv6)
{
	struct work *work = my_work();

	if (!work)
		return false;
	work->source = (struct source_key){ .prefix_length = 160 + 128, .slot = port->slot, .network = port->network, .ipv6 = ipv6 };
	mac_copy(work->source.mac, mac);
	address_copy(work->source.address, address);
	return bpf_map_lookup_elem(&further_sources, &work->source);
}

INLINE bool device_owns(const struct device *device, const __u8 *mac, const __u8 *address, bool ipv6)
{
	for (int i = 0; i < MAX_SOURCES && i < device->source_count; i++) {
		const struct source *source = &device->sources[i];

		if ((WORD(address, 0) & WORD(source->mask, 0)) == WORD(source->address, 0) &&
		    (WORD(address, 1) & WORD(source->mask, 1)) == WORD(source->address, 1) &&
		    ipv6 == source->ipv6 && mac_equal(mac, source->mac))
			return true;
	}
	return device->has_further_sources && is_further_source(&device->attachment, mac, address, ipv6);
}

INLINE bool device_owns_source(const struct device *device, const struct flow_key *key)
{
	return device_owns(device, key->source_mac, key->tuple.source, key->tuple.ipv6);
}

/*
 * Says whether an input that may use any address may use this MAC. Like a switch, it can also learn where the MAC
 * is, from any kind of frame.
 */
INLINE bool claim_source_mac(const struct flow_key *key, const struct attachment *input, bool from_port, bool learn)
{
	struct mac_key source = mac_on(input->network, key->source_mac);
	const struct owner *owner = bpf_map_lookup_elem(&macs, &source);
	const struct place *seen;

	if (owner)
		return owner_is_at(owner, &key->input);
	if (mac_is_group(key->source_mac))
		return false;
	if (!learn)
		return true;

	seen = bpf_map_lookup_elem(&learned, &source);
	if (from_port) {
		if (seen)
			bpf_map_delete_elem(&learned, &source);
	} else if (!learned_is_at(seen, &key->input)) {
		__u32 *moved = bpf_map_lookup_elem(&moves, &input->slot);

		bpf_map_update_elem(&learned, &source, &key->input, BPF_ANY);
		if (seen && moved)
			++*moved;
	}
	return true;
}

/* Finds the router behind a port, and counts the namespaces up to and including its own. */
INLINE const struct router_port *enter_router(const struct mac_key *port, const struct tuple *tuple, __u8 *hops)
{
	struct entrance entrance = { .port = *port };
	const struct router_port *found = bpf_map_lookup_elem(&router_ports, &entrance);

	*hops = 1;
	if (found || tuple->ipv6)
		return found;
	*hops = 2;
	IP(entrance.floating_ip) = IP(tuple->destination);
	return bpf_map_lookup_elem(&router_ports, &entrance);
}

/* Says whether a distributed router leaves a packet to its SNAT namespace, unless its source has a floating IP here. */
INLINE bool goes_to_snat(const struct router_port *port, const struct route *route)
{
	return port->to_snat.mtu && (!route || route->gateway);
}

/* Gives out the ends that a router was last seen to give to in, and says whether they are known. */
INLINE bool translate_connection(const struct slot_generation *router, const struct tuple *in, struct tuple *out)
{
	struct work *work = my_work();

	if (!work)
		return false;
	translation_for(&work->translation, router, in);
	if (!translation_find(&work->translation, coarse_time()))
		return false;
	set_ends(out, &work->translation.ends);
	return true;
}

/* Says whether a TCP segment leaves with a new source and nothing else, or comes in with a new destination. */
INLINE bool crosses_gateway(const struct router_port *port, const struct route *route, const struct tuple *in, const struct tuple *out)
{
	bool same_source = IP(in->source) == IP(out->source), same_destination = IP(in->destination) == IP(out->destination);

	if (in->protocol != IPPROTO_TCP || !route || route->tracked || port->gateway == route->gateway)
		return false;
	if (port->gateway)
		return !same_destination && same_source && in->source_port == out->source_port;
	return port->masquerade == MASQUERADE_TRACKED && !same_source && same_destination && in->destination_port == out->destination_port;
}

/* Gives an IPv4 packet the addresses and ports that the router would, and finds its route. */
INLINE enum outcome predict_translated(const struct router_port *port, struct prediction *prediction, const struct tuple *in,
				       struct tuple *tuple, enum miss_action action, const struct route **route)
{
	const struct slot_generation *router = &prediction->router;
	__u32 slot = router->slot;
	bool to_floating_ip = translate(slot, NAT_DESTINATION, tuple->destination), from_floating_ip = false, masquerades = false;

	if (!IP(tuple->destination))
		return MISS_slow_destination;
	*route = route_to(slot, false, tuple->destination);
	if (!*route || (*route)->gateway || to_floating_ip) {
		from_floating_ip = translate(slot, NAT_SOURCE, tuple->source);
		masquerades = !from_floating_ip && port->masquerade != MASQUERADE_NEVER;
	}
	if (!from_floating_ip && goes_to_snat(port, *route))
		*route = &port->to_snat;
	if (!*route)
		return MISS_no_route;
	/* The router keeps one port of a link-local address for its metadata proxy. */
	if (in->destination[0] == 169 && in->destination[1] == 254)
		prediction->checks = 0;
	if (!IP(tuple->source) || (masquerades && port->masquerade == MASQUERADE_SLOW))
		return MISS_slow_destination;
	if (!masquerades && !(*route)->tracked) {
		/* A path needs a router that does the same whichever end has opened: a floating IP at the gateway, or no gateway. */
		if (port->gateway != to_floating_ip || (*route)->gateway != from_floating_ip || (to_floating_ip && from_floating_ip))
			prediction->checks = 0;
		return HIT;
	}

	if (!has_ports(tuple))
		return MISS_protocol;
	/* What conntrack finds invalid escapes SNAT, and must earn no lease by that. */
	if (!translate_connection(router, in, tuple) ||
	    (masquerades && port->masquerade == MASQUERADE_TRACKED && IP(tuple->source) == IP(in->source)))
		return action == ACTION_NOTE ? MISS_untranslated : HIT;
	if (is_for_a_service_port(tuple))
		return MISS_service_port;
	if ((*route)->tracked)
		*route = route_to(slot, false, tuple->destination);
	if (prediction->checks)
		prediction->checks = crosses_gateway(port, *route, in, tuple) ? prediction->checks | CHECK_TRANSLATION : 0;
	return HIT;
}

/* Does to the expected packet what the router behind entrance would do. */
INLINE enum outcome predict_routed(const struct mac_key *entrance, const struct tuple *in, struct expected *expected,
				   struct prediction *prediction, enum miss_action action)
{
	const struct router_port *port = enter_router(entrance, &expected->tuple, &prediction->hops);
	const struct routing *state = bpf_map_lookup_elem(&routing, &(__u32){ 0 });
	struct tuple *tuple = &expected->tuple;
	const struct route *route = NULL;
	enum outcome outcome = HIT;
	const struct owner *exit;
	__u32 slot;

	if (!state || !port)
		return MISS_slow_destination;
	slot = prediction->router.slot = port->slot;
	prediction->router_key = port->key;
	prediction->mtu = MIN(prediction->mtu, port->mtu);
	if (bpf_ktime_get_coarse_ns() > state->alive_until)
		return MISS_agent_silent;

	prediction->router.generation = generation_in(&router_generations, slot);
	if (!prediction->router.generation)
		return MISS_suspended;

	if (tuple->ipv6) {
		route = route_to(slot, true, tuple->destination);
		if (goes_to_snat(port, route))
			route = &port->to_snat;
	} else {
		outcome = predict_translated(port, prediction, in, tuple, action, &route);
	}
	if (outcome || !route)
		return outcome ?: MISS_no_route;

	if (port->excludes && is_excluded(slot, in, tuple))
		return MISS_excluded;
	if (!port->hooked || !route->hooked)
		prediction->checks = 0;
	if (prediction->checks && port->excludes)
		prediction->checks |= CHECK_EXCLUSIONS;
	/* A distributed router sees only one direction of what stays inside, and filters none of that. */
	if (port->gateway || !route->distributed)
		prediction->filters = (port->filters & FILTER_ENTERING) | (route->filters & FILTER_LEAVING);
	prediction->crossings = metered_crossings(&prediction->router.slot, port, route);
	prediction->hops += route->relayed;
	if (expected->ttl <= prediction->hops)
		return MISS_ttl;
	expected->ttl -= prediction->hops;
	expected->network = route->port.network;
	mac_copy(prediction->source_mac, route->port.mac);
	prediction->distributed = route->distributed;
	prediction->mtu = MIN(prediction->mtu, route->mtu);
	exit = bpf_map_lookup_elem(&macs, &route->port);
	return exit && exit->kind == OWNER_ROUTER ? HIT : MISS_slow_destination;
}

/* Says whether a frame from outside the node was routed by another node's distributed router. */
INLINE bool is_from_dvr(const struct node *node, const struct flow_key *key)
{
	return node->distributed && bpf_map_lookup_elem(&dvr_macs, key->source_mac);
}

INLINE enum outcome predict_destination(const struct flow_key *key, struct expected *expected, struct prediction *prediction,
					bool from_dvr, enum miss_action action)
{
	struct mac_key destination = mac_on(expected->network, key->destination_mac);
	/* Read before the look-up: the agent changes the generation after it has taken a router's port away. */
	__u32 transit_generation = generation_in(&generations, SLOT_TRANSIT);
	const struct owner *owner = bpf_map_lookup_elem(&macs, &destination);
	const __u8 *gateway;

	mac_copy(prediction->source_mac, key->source_mac);
	if (from_dvr && (!owner || owner->kind != OWNER_ROUTER)) {
		if (!owner || owner->kind != OWNER_DEVICE)
			return MISS_slow_destination;
		gateway = expected->tuple.ipv6 ? owner->gateway_macs[1] : owner->gateway_macs[0];
		if (!mac_is_zero(gateway))
			mac_copy(prediction->source_mac, gateway);
		return HIT;
	}
	if (!owner)
		return bpf_map_lookup_elem(&learned, &destination) ? HIT : MISS_unknown_destination;
	if (owner->kind == OWNER_ROUTER) {
		prediction->transit_generation = transit_generation;
		return predict_routed(&destination, &key->tuple, expected, prediction, action);
	}
	return owner->kind == OWNER_SLOW ? MISS_slow_destination : HIT;
}

/* Carries out the miss action, and returns the reason why it could not, if any. */
INLINE enum outcome predict(const struct node *node, struct packet *packet, enum miss_action action)
{
	struct flow_key *key = &packet->key;
	struct prediction prediction;
	const struct attachment *input;
	const struct device *device;
	bool owned = true, from_dvr = false;
	struct expected expected;
	enum outcome outcome;
	__u32 newest, slot, mtu;
	__u64 network;

	if (action == ACTION_TALLY && is_tunnel(&key->input))
		return HIT;
	/* Read before any look-up, so that whatever the agent changes from here on makes the note too old. */
	newest = generation_in(&generations, SLOT_NEWEST);
	input = attachment_at(&key->input, &device);
	if (!input)
		return !is_tunnel(&key->input) && key->input.segment ? MISS_vlan_tag : MISS_unknown_input;
	network = input->network;
	slot = input->slot;
	mtu = input->mtu;
	if (device && action != ACTION_EXPLAIN)
		tally(&tallies, &slot, false);
	if (action == ACTION_TALLY)
		return HIT;

	if (!device && is_from_dvr(node, key))
		from_dvr = true;
	else if (!device || device->any_source)
		owned = claim_source_mac(key, input, device, action != ACTION_EXPLAIN);
	else if (action != ACTION_LEARN)
		owned = device_owns_source(device, key);
	if (action == ACTION_LEARN)
		return HIT;
	if (!owned)
		return MISS_foreign_source;

	if (is_for_a_service_port(&key->tuple))
		return MISS_service_port;
	if (key->tuple.protocol == IPPROTO_TCP && !node->tcp_allowed)
		return MISS_conntrack_settings;
	if (bpf_ktime_get_coarse_ns() > node->alive_until)
		return MISS_agent_silent;
	__builtin_memset(&prediction, 0, sizeof(prediction));
	prediction.newest_generation = newest;
	prediction.mtu = MIN(mtu, 0xffff);
	prediction.input.slot = slot;
	if (device)
		prediction.input_zone = device->zone;
	prediction.checks = has_ports(&key->tuple) ? checks_at(input, device, CHECK_INPUT) : 0;
	prediction.zone = input->zone;
	prediction.hinted = packet->hinted;
	prediction.input.generation = generation_in(&generations, slot);
	if (!prediction.input.generation || prediction.input.generation > newest)
		return MISS_suspended;

	prediction.written = bpf_jiffies64();
	expect(&expected, network, packet);
	if (device && device->marks)
		expected.tuple.dscp = device->dscp;
	outcome = predict_destination(key, &expected, &prediction, from_dvr, action);
	if (action == ACTION_EXPLAIN)
		return outcome;
	if (prediction.router.slot)
		tally(&router_tallies, &prediction.router.slot, false);
	return outcome ?: note_write(node, &expected, key, &prediction);
}
