package model

// RouterNotice tells the L3 agent that what it knows is out of date. The agent then asks its source, which has
// these methods. All but Run are called from several goroutines at once, and may be called as soon as Run is.
//
//	// Run sends notices until ctx ends. The agent takes each at once. It syncs in full at start without being told.
//	Run(ctx context.Context, notices chan<- RouterNotice) error
//
//	// RouterIDs lists every router that is scheduled to this node. The agent removes all others.
//	RouterIDs(ctx context.Context) ([]RouterID, error)
//
//	// Routers returns those of the given routers that are scheduled to this node, complete with their port
//	// forwardings and rate limits. The agent removes one that is left out, so a source that cannot fetch something
//	// returns an error, and one that cannot read a router sets its Invalid. The agent asks for a chunk of routers at
//	// a time, and retries with back-off and smaller chunks.
//	Routers(ctx context.Context, ids []RouterID) ([]*Router, error)
//
//	// ReportFloatingIPs is called once the statuses are in force, and again if it fails. The map is empty if all that
//	// the agent did was to remove an address whose floating IP it never knew, or that another node may serve now.
//	ReportFloatingIPs(ctx context.Context, router RouterID, statuses map[FloatingIPID]FloatingIPStatus) error
//
//	// ReportVPN is called after each look at a router's tunnels, and again if it fails. The source passes on what is
//	// news. Without states, it is no longer this node that answers for them.
//	ReportVPN(ctx context.Context, router RouterID, states []VPNState) error
//
//	// SetHAState tells of this node's state in an HA router: once it is first known, and at each change. It does not
//	// block. The source delivers it, and does so again whenever it may have been lost. HANone forgets the router.
//	SetHAState(RouterID, HAState)
//
//	// SetOutcome tells what has become of each attempt to apply or remove a router. It does not block.
//	SetOutcome(RouterOutcome)
//
//	// ResetHAPorts is called before the first RouterIDs if the node has no router, as after a reboot, and again if it
//	// fails. No HA port is then to count as wired until the L2 agent has said so anew.
//	ResetHAPorts(ctx context.Context) error
//
//	// SetCounts gives the figures for the next heartbeat. It does not block.
//	SetCounts(RouterCounts)
//
//	Status() SourceStatus
type RouterNotice struct {
	// Changed routers are fetched again, ahead of any full sync. They may be new, or scheduled elsewhere.
	Changed []RouterID
	// Removed routers are deleted or have left this node. They are torn down without asking.
	Removed []RouterID
	// Networks have changed: each router with a port on one of them is fetched again.
	Networks []NetworkID
	// FullSync says that notices may have been lost, or that anything may have changed.
	FullSync bool
	// Revision grows with each state that the source has produced, so that status can say which one is applied.
	Revision uint64
	// Request is behind this notice, if the source knows of one.
	Request RequestID
}

// RouterOutcome is what has become of a router on the node.
type RouterOutcome struct {
	ID RouterID
	// Router is the source's own value, or nil if the router was to be removed. Unless Failed is set, it is in force, and
	// the connections that it denies have stopped.
	Router *Router
	Failed bool
	// Backup says that the node forwards nothing for the router, because it is not the primary.
	Backup bool
}

// RouterCounts is what the L3 agent's heartbeat says about its load.
type RouterCounts struct {
	Routers, Gateways, Interfaces, FloatingIPs int
}
