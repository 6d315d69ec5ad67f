/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* How a hook in a router's namespace knows where it is. */
#pragma once

#include "connections.h"

/*
 * A device's own program only says which device it is, in these words of the skb's control block, and goes on to one of the
 * map "programs". It holds no other map, and does nothing once that one has lost its pin. The network is zero for a device
 * that leads to a floating namespace.
 */
enum router_device { DEVICE_NETWORK_LOW, DEVICE_NETWORK_HIGH, DEVICE_ZONE, DEVICE_ROUTER, DEVICE_IS_GATEWAY };

/* Returns the state of the router's zone, unless that has gone to another router. */
INLINE const struct zone_state *zone_of_router(const struct __sk_buff *skb)
{
	const struct zone_state *state = zone_at(skb->cb[DEVICE_ZONE]);

	return state && READ_ONCE(state->router) == skb->cb[DEVICE_ROUTER] ? state : NULL;
}
