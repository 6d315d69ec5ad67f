/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The hybrid firewall tracks each port's connections in a zone of its own, while the table has one entry for a whole
 * network. An entry is therefore taken to be in the zones of the ports whose fixed addresses it has: iptables believes
 * hints about those addresses, and the agent hands the entry over there. That is right only if such an address opens
 * nothing away from its port, and a port opens nothing with any other address.
 */
#pragma once

#include "connections.h"

struct port_zone_key {
	__u8 address[16];
	/* The network's. */
	__u16 zone;
	bool ipv6;
	__u8 zero[5];
} ALIGNED(8);

struct port_zone {
	/* Zero if nothing may open with the address. */
	__u32 slot;
	/* In the node's conntrack. */
	__u32 zone;
};

/* The agent reads what an earlier build has left: a new layout needs a new name. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, struct port_zone_key);
	__type(value, struct port_zone);
} port_zones SEC(".maps");

/* filtered says that the end, which has that slot and that key in devices, is a port with rules. */
INLINE bool is_at_home(const __u8 *address, bool ipv6, __u16 zone, bool filtered, __u32 slot, struct attachment_key end)
{
	struct port_zone_key key = { .zone = zone, .ipv6 = ipv6 };
	const struct port_zone *home;
	const struct device *device;

	address_copy(key.address, address);
	home = bpf_map_lookup_elem(&port_zones, &key);
	if (home || !filtered)
		return !home || (filtered && home->slot == slot);
	device = device_at(end);
	return device && !device->zone.id;
}

/* Says whether a packet's addresses name exactly the zones that it would cross on a path, as far as checks goes. */
__noinline bool addresses_name_zones(const struct packet *packet, const struct plan *plan, __u32 zone, __u32 checks)
{
	const struct flow_key *key;

	if (!packet || !plan)
		return false;
	key = &packet->key;
	return is_at_home(key->tuple.source, key->tuple.ipv6, zone, checks & CHECK_INPUT, plan->input.slot,
			  key_on(key->input.ifindex, key->input.segment)) &&
	       is_at_home(key->tuple.destination, key->tuple.ipv6, zone, checks & CHECK_OUTPUT, plan->output.slot,
			  key_on(plan->ifindex, plan->vlan_tag));
}
