// Package fastpath keeps the eBPF fast path true to what the agents have put in force on the slow path.
//
// Switch serves the L2 agent and Routers the L3 agent. Both are handed plain values, and accelerate only what comes
// with a granting model.Verdict. An agent suspends what it is about to change, changes the slow path, and then hands
// over the new values.
package fastpath
