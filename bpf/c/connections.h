/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The connections that have opened here and not in conntrack. Like conntrack, the table has one entry for both
 * directions, keeps networks apart by zone, and holds no permission: it only says which end has opened a connection.
 *
 * Most connections end within a second, and conntrack never hears of them. The L2 agent hands the others over, by
 * writing them into conntrack, so that they would survive the programs. They stay in the table, which goes on seeing
 * all their packets, and the agent keeps conntrack's entries true to it.
 *
 * A routed connection has an entry wherever conntrack would: in the zone of each stateful port, and in one that stands
 * for the router's namespace, where the L3 agent hands it over.
 *
 * The agent maps these arrays into its memory, also when an earlier build has made them: a new layout needs a new name.
 */
#pragma once

#include "parse.h"
#include "hash.h"

enum state {
	STATE_FREE,
	/* A core is filling the entry in. */
	STATE_CLAIMED,
	/* Both ends have sent a FIN. */
	STATE_CLOSED,
	STATE_RESET,
	STATE_SYN_SENT,
	STATE_SYN_RECEIVED,
	STATE_ESTABLISHED,
	STATE_HALF_CLOSED,
	STATE_UDP_UNREPLIED,
	STATE_UDP_REPLIED,
	STATE_UDP_STREAM,
	STATES = 16,
};

enum status_flag {
	STATUS_HANDED_OVER = 1,
	/* The agent has to write the connection into conntrack. */
	STATUS_DUE = 2,
	/* The opener's FIN, and one bit higher the responder's. */
	STATUS_FIN = 4,
	/* There has been a second SYN: both ends open at once, or the opener has forgotten the connection. */
	STATUS_SYN_AGAIN = 16,
	STATUS_WINDOW_CLOSED = 32,
	/* A packet has entered the router, whose conntrack has picked the connection up as best it could. */
	STATUS_PICKED_UP = 64,
	/* The router's conntrack has seen the SYN, and has chosen the address and port that one end has outside. */
	STATUS_BOUND = 128,
};

#define STATUS_TRACKED (STATUS_HANDED_OVER | STATUS_PICKED_UP | STATUS_BOUND)

/* Only ever changed as one word, by compare-and-swap. No two entries of a bucket have the same tag. */
struct status {
	/* By coarse_time, when the last packet came. */
	__u32 seen;
	__u16 tag;
	__u8 state;
	__u8 flags;
} ALIGNED(8);

/* The connection's first packet. In a router's zone, a floating IP stands as its fixed address. */
struct connection_key {
	__u8 source[16];
	__u8 destination[16];
	__u16 destination_port;
	__u16 source_port;
	__u16 zone;
	__u8 protocol;
	bool ipv6;
} ALIGNED(8);

/* The ends of a connection, which index its arrays. */
enum end { OPENER, RESPONDER };

struct connection {
	struct connection_key key;
	union {
		/* That of the port or segment at each end, under which its rules were last found to allow the connection. */
		__u32 generation[2];
		/* In a router's zone: what the address of each end is outside, or zero if it is not translated. */
		__be32 floating_ip[2];
	};
	/* TCP: the sequence number after the last that each end has sent, and its highest acknowledgement. */
	__u32 sent[2];
	__u32 acknowledged[2];
	/* For people, and without a lock. */
	__u32 packets[2];
	__u64 bytes[2];
	/* By coarse_time. */
	__u32 opened_at;
	union {
		/* The agent writes this: it is when conntrack's entry would end. */
		__u32 tracked_until;
		/* If it is bound: the port that goes with its one floating_ip. */
		__u32 outside_port;
	};
};

/* See stamps.h. */
struct stamp {
	__u16 tag;
	__u16 time;
} ALIGNED(4);

#define BUCKET_WAYS 7
#define BUCKET_STAMPS 8

/* A search reads only the first cache line. */
struct bucket {
	struct status status[BUCKET_WAYS];
	/* As in struct flow. */
	bool in_stack[8];
	struct connection connection[BUCKET_WAYS];
	struct stamp datagrams[BUCKET_STAMPS];
};

_Static_assert(sizeof(struct bucket) == 768, "a bucket is twelve cache lines");

/* The loader sets the size and the mask. */
const volatile __u32 bucket_mask = 0;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct bucket);
} connections SEC(".maps");

/* Networks have the zones below this one, and routers this one plus their slot. */
enum zone_range { FIRST_ROUTER_ZONE = 4096, ZONES = 8192 };

/* A byte for each bucket that the L2 agent has to look at soon, and then the same for the L3 agent. */
struct due {
	bool bucket[64];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct due);
} due_buckets SEC(".maps");

struct zone_state {
	/* The open connections that conntrack does not have, or has only the SYN of. */
	__s32 untracked;
	/*
	 * The epoch grows whenever conntrack may have got connections behind the programs' back. Nothing opens until the
	 * agent has read those, and has set ready_in to one more than the epoch.
	 */
	__u32 epoch;
	__u32 ready_in;
	/* The index of the last connection to open, for the agent's self-check. */
	__u32 newest;
	/* Grows with each connection that opens. The agent sets the second to a value up to which it has released them all. */
	__u32 opened;
	__u32 released;
	/* The key of the router that the zone stands for. */
	__u32 router;
	/* The network has a local port without hooks that may pass on replies, such as a router's. */
	bool has_detour;
	/* The router has given some TCP connections of a floating IP another port, which no new one may have. They have stamps. */
	bool has_taken_ports;
	/* The router has a firewall, to which it matters which end has opened a connection. */
	__u32 filtered;
	/* Gives each zone a cache line of its own. */
	__u8 zero[28];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, ZONES);
	__type(key, __u32);
	__type(value, struct zone_state);
} zones SEC(".maps");

struct opening {
	/* By coarse_time. From then on nothing opens, and OVS has the last word on what is open. */
	__u32 until;
	/* The same from the L3 agent, for routed paths. */
	__u32 routed_until;
	/* The mark that tells OVS a packet's role, which goes into the low bits. Zero where nothing ever opens. */
	__u32 hint;
	/* No port has a connection in the table, and none will before the agent has read conntrack again. */
	__u32 dormant;
	/* The firewall is the hybrid one. See portzones.h. */
	__u32 port_zones;
	/* How many connections that conntrack lacks each zone may have. */
	__s32 quota;
	/* The outer source ports of VXLAN. */
	__u16 first_port;
	__u16 port_count;
	/* The programs set this. See fragments.h. */
	__u32 fragments_lost_until;
	/* Conntrack's, by state, in the unit of coarse_time. */
	__u32 timeouts[STATES];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct opening);
} opening SEC(".maps");

ONLY_VALUE(opening);

INLINE bool is_before(__u32 a, __u32 b)
{
	return (__s32)(a - b) < 0;
}

/* An agent never grants more than a few seconds, so a time that has wrapped round grants nothing. */
INLINE bool is_granted(const __u32 *until, __u32 now)
{
	return READ_ONCE(*until) - now < COARSE_SECONDS(10);
}

INLINE bool is_opening(__u32 now)
{
	return is_granted(&opening_value.until, now);
}

INLINE struct zone_state *zone_at(__u32 zone)
{
	return bpf_map_lookup_elem(&zones, &zone);
}

INLINE __u64 word_of(struct status status)
{
	return status.seen | (__u64)status.tag << 32 | (__u64)status.state << 48 | (__u64)status.flags << 56;
}

INLINE struct status status_in(__u64 word)
{
	return (struct status){ .seen = word, .tag = word >> 32, .state = word >> 48, .flags = word >> 56 };
}

INLINE struct status status_at(const struct status *at)
{
	return status_in(READ_ONCE(WORD(at, 0)));
}

INLINE bool status_swap(struct status *at, struct status old, struct status new)
{
	return __sync_val_compare_and_swap((__u64 *)at, word_of(old), word_of(new)) == word_of(old);
}

INLINE bool is_open(struct status status)
{
	return status.state > STATE_RESET;
}

INLINE bool is_untracked(struct status status)
{
	return is_open(status) && !(status.flags & STATUS_TRACKED & ~STATUS_BOUND);
}

/* Another core may have read the clock later, and have set a time that lies ahead of now. */
INLINE bool has_expired(struct status status, __u32 now)
{
	return is_before(status.seen + opening_value.timeouts[status.state % STATES], now);
}

INLINE __u64 end_hash(__u64 seed, const __u8 *address, __u64 port, bool ipv6)
{
	if (ipv6)
		return mix(mix_words(seed, address, 2), port);
	return mix(seed, WORD(address, 0) | port << 32);
}

/* The last four bytes of a connection's key. */
INLINE __u32 kind_of(__u16 zone, const struct tuple *tuple)
{
	return zone | tuple->protocol << 16 | (__u32)tuple->ipv6 << 24;
}

#define KIND(key) (*(__u32 *)&(key)->zone)

/* Is the same for both directions. Its low bits choose the bucket. */
INLINE __u64 connection_hash(__u16 zone, const struct tuple *tuple)
{
	__u64 seed = this_node()->seed;

	return mix(end_hash(seed, tuple->source, tuple->source_port, tuple->ipv6) +
		   end_hash(seed, tuple->destination, tuple->destination_port, tuple->ipv6), kind_of(zone, tuple));
}

INLINE __u16 tag_of(__u64 hash)
{
	return hash >> 48 | 1;
}

INLINE struct bucket *bucket_of(__u64 hash)
{
	return bpf_map_lookup_elem(&connections, &(__u32){ hash & bucket_mask });
}

INLINE __u32 ports_reversed(const struct tuple *tuple)
{
	return PORTS(tuple) << 16 | PORTS(tuple) >> 16;
}

INLINE bool ends_equal(const struct connection_key *key, __u32 ports, const __u8 *source, const __u8 *destination, bool ipv6)
{
	if (PORTS(key) != ports || !same_word(key->source, source) || !same_word(key->destination, destination))
		return false;
	return !ipv6 || (WORD(key->source, 1) == WORD(source, 1) && WORD(key->destination, 1) == WORD(destination, 1));
}

/* A connection as a packet has found it. */
struct match {
	struct bucket *bucket;
	struct status status;
	__u64 way;
	/* The end that has sent the packet. */
	__u64 end;
};

/* Returns the way that has a tag, or BUCKET_WAYS. */
INLINE __u64 way_of(const struct bucket *bucket, __u16 tag)
{
	__u64 way;

	UNROLLED
	for (way = 0; way < BUCKET_WAYS; way++) {
		if (READ_ONCE(bucket->status[way].tag) == tag)
			break;
	}
	OPAQUE(way);
	return way;
}

/* Returns the connection that a packet belongs to, unless there is none or it has expired. Sets match if so. */
INLINE struct connection *connection_find(__u64 hash, __u16 zone, const struct tuple *tuple, __u32 now, struct match *match)
{
	struct bucket *bucket = bucket_of(hash);
	struct connection *connection;
	__u64 way;

	if (!bucket)
		return NULL;
	way = way_of(bucket, tag_of(hash));
	OPAQUE(way);
	if (way >= BUCKET_WAYS)
		return NULL;
	match->status = status_at(&bucket->status[way]);
	connection = &bucket->connection[way];
	OPAQUE(connection);
	if (match->status.tag != tag_of(hash) || match->status.state == STATE_CLAIMED ||
	    (match->status.seen != now && has_expired(match->status, now)) || KIND(&connection->key) != kind_of(zone, tuple))
		return NULL;
	if (ends_equal(&connection->key, PORTS(tuple), tuple->source, tuple->destination, tuple->ipv6))
		match->end = OPENER;
	else if (ends_equal(&connection->key, ports_reversed(tuple), tuple->destination, tuple->source, tuple->ipv6))
		match->end = RESPONDER;
	else
		return NULL;
	OPAQUE(match->end);
	match->bucket = bucket;
	match->way = way;
	return connection;
}

INLINE void mark_due(__u64 hash, __u32 zone)
{
	__u32 index = (hash & bucket_mask) + zone / FIRST_ROUTER_ZONE * (bucket_mask + 1);
	struct due *due = bpf_map_lookup_elem(&due_buckets, &(__u32){ index / sizeof(*due) });

	if (due)
		due->bucket[hash % sizeof(*due)] = true;
}

INLINE void count_untracked(__u32 zone, __s32 change)
{
	struct zone_state *state = zone_at(zone);

	if (state)
		__sync_fetch_and_add(&state->untracked, change);
}

/* Says whether a connection has ended without conntrack's ever hearing of it. */
INLINE bool is_done(struct status status)
{
	return !is_open(status) && !(status.flags & STATUS_TRACKED);
}

/* An open connection never gives way, and neither does one whose end conntrack has yet to hear of. */
INLINE bool may_replace(struct status status, __u32 now)
{
	if (status.state == STATE_CLAIMED)
		return false;
	return status.state == STATE_FREE || has_expired(status, now) || is_done(status);
}

/* Returns the way that a new connection would take, or BUCKET_WAYS. */
__noinline __u32 connection_vacancy(__u64 hash, __u32 now)
{
	struct bucket *bucket = bucket_of(hash);
	__u32 way, oldest = BUCKET_WAYS, longest = 0;

	if (!bucket)
		return BUCKET_WAYS;
	way = way_of(bucket, tag_of(hash));
	if (way < BUCKET_WAYS)
		return way;
	for (way = 0; way < BUCKET_WAYS; way++) {
		struct status status = status_at(&bucket->status[way]);

		if (status.state == STATE_FREE)
			return way;
		if (may_replace(status, now) && now - status.seen >= longest) {
			oldest = way;
			longest = now - status.seen;
		}
	}
	return oldest;
}

/* Two cores that open one connection at once may claim different ways. At least one of them sees that here. */
INLINE bool has_twins(const struct bucket *bucket, __u16 tag)
{
	__u32 count = 0;

	/* Counts without a branch, which would multiply the verifier's work. */
	UNROLLED
	for (int way = 0; way < BUCKET_WAYS; way++) {
		__u32 difference = READ_ONCE(bucket->status[way].tag) ^ tag;

		OPAQUE(difference);
		count += (difference - 1) >> 31;
	}
	return count > 1;
}

/* The exchange orders the entry's fields before its status. */
INLINE void connection_publish(struct status *at, struct status status)
{
	__sync_lock_test_and_set((__u64 *)at, word_of(status));
}

/* Takes an entry for a connection's first packet, and returns it with its key filled in. Sets at to its status. */
INLINE struct connection *connection_claim(__u64 hash, __u16 zone, const struct tuple *tuple, __u32 now, struct status **at)
{
	struct bucket *bucket = bucket_of(hash);
	__u64 way = connection_vacancy(hash, now);
	struct connection *connection;
	struct status old;

	OPAQUE(way);
	if (!bucket || way >= BUCKET_WAYS)
		return NULL;
	/* Linux 6.1 forgets the bound if the compiler has put the way on the stack before the test. */
	OPAQUE(way);
	*at = &bucket->status[way];
	old = status_at(*at);
	if (!may_replace(old, now) || !status_swap(*at, old, (struct status){ .tag = tag_of(hash), .state = STATE_CLAIMED }))
		return NULL;
	connection = &bucket->connection[way];
	if (is_untracked(old))
		count_untracked(connection->key.zone, -1);
	if (has_twins(bucket, tag_of(hash))) {
		connection_publish(*at, (struct status){});
		return NULL;
	}
	bucket->in_stack[way] = false;
	__builtin_memset(connection, 0, sizeof(*connection));
	address_copy(connection->key.source, tuple->source);
	address_copy(connection->key.destination, tuple->destination);
	PORTS(&connection->key) = PORTS(tuple);
	KIND(&connection->key) = kind_of(zone, tuple);
	connection->opened_at = now;
	return connection;
}
