package model

// LogID names a log of Neutron's logging API.
type LogID string

// Log asks for a record of what a port's security groups decide.
type Log struct {
	ID      LogID
	Project string
	// Accepted is for the connections that open, and Dropped for the packets that are refused.
	Accepted, Dropped bool
	// Group, unless it is empty, confines Accepted to the connections that one of its rules allows.
	Group GroupID
}

// NetworkLogSettings is the section [network_log].
type NetworkLogSettings struct {
	// RateLimit is how many records an agent writes in a second, and BurstLimit how many at once.
	RateLimit, BurstLimit int
	// File is empty if the records go to the journal or to syslog.
	File    string
	Journal bool
}

// The least limits of a network log, which are also their defaults.
const (
	MinLogRate  = 100
	MinLogBurst = 25
)

// FirstPacket has opened a connection in the fast path.
type FirstPacket struct {
	Port      OFPort
	Direction Direction
	// Frame has the headers, as the port has sent or received them.
	Frame []byte
}
