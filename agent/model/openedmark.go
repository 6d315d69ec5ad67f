package model

// OpenedMark is the lower half of the mark with which a packet crosses a router that has a firewall, if its connection
// has opened in the fast path.
const OpenedMark = 0x2b6d
