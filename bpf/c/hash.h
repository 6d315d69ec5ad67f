/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Keyed hashing, and the checksums that let all cores share array entries without a lock.
 *
 * A writer stores an entry and a hash of it. A reader copies the entry to its stack and uses the copy only if the
 * hash agrees, so an entry that was torn by a concurrent write is a miss and never another flow's plan. Unlike a
 * sequence lock this needs no memory barrier, which BPF lacks, and a reader writes nothing. The kernel's hash maps
 * would not do instead: they reuse an element while another core may still be reading it.
 */
#pragma once

#include "base.h"

/* A loop with a constant bound. The compiler unrolls before it inlines, and would otherwise leave it rolled. */
#define MAX_WORDS 16
#define FOR_WORDS(i, count) UNROLLED for (unsigned int i = 0; i < MAX_WORDS; i++) if (i < (count))

/* A product's best-mixed bits are its highest. The swap brings them down, in one instruction. */
INLINE __u64 stir(__u64 hash)
{
	return __builtin_bswap64(hash * 0x9e3779b97f4a7c15ULL);
}

/*
 * One round would not do. A product carries differences only upwards, so flipping a word's top bit would flip one
 * known bit of the hash under every seed, and the next word could flip it back.
 */
INLINE __u64 mix(__u64 hash, __u64 word)
{
	return stir(stir(hash ^ word));
}

INLINE __u64 mix_words(__u64 hash, const void *from, const unsigned int count)
{
	FOR_WORDS(i, count)
		hash = mix(hash, ((const __u64 *)from)[i]);
	return hash;
}

/* Copies count words, reading each once, and returns their checksum. */
INLINE __u64 copy_checksummed(__u64 hash, void *to, const void *from, const unsigned int count)
{
	FOR_WORDS(i, count) {
		__u64 word = READ_ONCE(((const __u64 *)from)[i]);

		((__u64 *)to)[i] = word;
		hash = mix(hash, word);
	}
	return hash;
}

INLINE bool same_word(const void *a, const void *b)
{
	return READ_ONCE(WORD(a, 0)) == WORD(b, 0);
}

INLINE bool words_equal(const void *a, const void *b, const unsigned int count)
{
	__u64 difference = 0;

	FOR_WORDS(i, count)
		difference |= ((const __u64 *)a)[i] ^ ((const __u64 *)b)[i];
	return !difference;
}
