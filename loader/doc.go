// Package loader puts the fast path into the kernel: it loads, pins, attaches and detaches the programs, and writes
// compiled entries to their maps.
//
// Under the pin path each map has a file of its name, and links/ has one for each attachment that is a BPF link. All
// of it outlives the agents, and all of it is a cache that may be removed at any time.
package loader
