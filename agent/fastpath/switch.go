package fastpath

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/fastpath/opening"
	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
	"shunt/loader"
)

const (
	// tickInterval is how often an agent shows a sign of life and reads the kill switch.
	tickInterval = time.Second
	// reloadDelay is how long traffic stays on OVS alone after the fast path has failed.
	reloadDelay = time.Minute
)

// SwitchConfig configures a Switch.
type SwitchConfig struct {
	Settings model.SwitchSettings
	FastPath model.FastPathSettings
	// DB and Switchd show what else is on the node's bridges, and reach the userspace datapath's conntrack.
	DB      *ovs.DB
	Switchd *ovs.Switchd
	Log     *slog.Logger
	// Dry keeps the Switch from loading, taking over or removing the programs, which may be a running agent's.
	Dry bool
	// Opened gets the first packets that SetInterest has asked for, in a goroutine of its own.
	Opened func(model.FirstPacket)
}

// Switch keeps the fast path in step with what the L2 agent has wired. The Set methods only take note, and Commit
// writes. Except for Status, its methods belong to one goroutine.
//
// It returns no errors. If the fast path cannot be loaded or written, it is taken away whole and OVS carries on.
type Switch struct {
	config SwitchConfig
	log    *slog.Logger
	status sharedStatus
	ticks  <-chan time.Time
	links  netdev.Watch

	ports    map[model.PortID]Port
	networks map[model.NetworkID]Network
	tunnels  map[model.Tunnel]bool
	dvrMACs  *model.DVRMACs
	arrivals arrivals
	// addressSets and cookies are kept only where connections open.
	addressSets policy.Sets
	cookies     map[string]flows.Cookie
	interests   map[model.PortID]loader.Interest
	// trunkBridges has the accelerated ports that are behind each trunk's bridge.
	trunkBridges set.Index[string, model.PortID]

	// stopKeeper ends the care of conntrack's entries. It is nil until that has begun.
	stopKeeper func()
	// stopOverloadWatch is nil unless programs are loaded beside the kernel datapath.
	stopOverloadWatch func()

	// programs is nil while none are loaded; loadAt is then when to try.
	programs *loader.FastPath
	loadAt   time.Time
	// cleared says that an agent without acceleration has removed what an earlier one may have left.
	cleared bool
	// written is nil until the agent knows every port. An earlier agent's entries serve until then.
	written *written

	dirtyPorts     map[model.PortID]bool
	dirtyNetworks  map[model.NetworkID]bool
	dirtyTunnels   map[model.Tunnel]bool
	dirtySets      map[model.AddressSetID]bool
	dirtyInterests set.Of[model.PortID]
	// probeDue says that what lies beyond the integration bridge has to be looked at again.
	probeDue bool
	// policingDue says that a qdisc may have come to be in the way of a rate limit, and policingUnapplied that OVS has
	// yet to be told of one that is gone.
	policingDue, policingUnapplied bool
}

// written is what the maps and hooks hold. It is thrown away with them.
type written struct {
	maps     *loader.Switch
	hooks    hooks
	node     node
	ports    map[model.PortID]*writtenPort
	networks map[model.NetworkID]*writtenNetwork
	// portSwitches has the ports that an operator has switched one by one.
	portSwitches map[model.PortID]bool
	dvrMACs      *model.DVRMACs
	// transitCut says that a router's port has been taken from the maps since routed leases were last ended.
	transitCut bool
	// shortages says what has found no room in the maps since the last check for drift, and oldShortages before it.
	shortages, oldShortages map[string]bool

	// keeper is nil where no connections open. unsettled says that it waits for the hooks of some zone.
	keeper    *opening.Keeper
	unsettled bool
	// disagreement is what the self-check has found.
	disagreement string
	// interests and stopReports are nil where no connections open.
	interests   *loader.Interests
	stopReports func()
}

// NewSwitch returns a Switch that has not touched the node yet.
func NewSwitch(config SwitchConfig) *Switch {
	s := &Switch{
		config: config, log: config.Log,
		ports: map[model.PortID]Port{}, networks: map[model.NetworkID]Network{}, tunnels: map[model.Tunnel]bool{},
		dirtyPorts: map[model.PortID]bool{}, dirtyNetworks: map[model.NetworkID]bool{}, dirtyTunnels: map[model.Tunnel]bool{},
		addressSets: policy.Sets{}, dirtySets: map[model.AddressSetID]bool{}, interests: map[model.PortID]loader.Interest{},
	}
	s.status.reset(nil, "acceleration is not configured")
	if config.FastPath.Enabled {
		s.ticks = time.Tick(tickInterval)
		s.status.reset(nil, admin.ReasonStarting)
	}
	return s
}

// Close gives conntrack every connection. It leaves the programs attached, so that traffic stays fast through a restart.
func (s *Switch) Close() {
	if s.stopKeeper != nil {
		s.stopKeeper()
	}
	s.letGo("stopping")
}

func (s *Switch) letGo(reason string) {
	s.stopOpening()
	if s.written != nil && s.written.stopReports != nil {
		s.written.stopReports()
	}
	s.status.reset(nil, reason)
	if s.stopOverloadWatch != nil {
		s.stopOverloadWatch()
	}
	if s.programs != nil {
		s.programs.Close()
	}
	s.links.Close()
	s.programs, s.written, s.stopOverloadWatch, s.policingDue = nil, nil, nil, true
}

// background runs a task until the returned function is called, which waits for its end.
func background(task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// check takes the fast path away if err is not nil.
func (s *Switch) check(err error) {
	if err == nil {
		return
	}
	s.stopOpening()
	if s.programs != nil {
		_, resetErr := s.programs.Reset() // Ends every lease, even if the programs can no longer be found by their pins.
		err = errors.Join(err, resetErr)
	}
	unloadErr := loader.Unload(s.config.FastPath.PinPath)
	s.log.Warn("the fast path is not available; carrying on with OVS alone", "reason", errors.Join(err, unloadErr))
	s.letGo(err.Error())
	s.loadAt = time.Now().Add(reloadDelay)
}

// prepare loads the programs and takes charge of their maps when it is time, and reports whether that is done.
func (s *Switch) prepare(synced bool) bool {
	if s.config.Dry {
		return false
	}
	settings := s.config.FastPath
	if s.stopKeeper == nil {
		s.keepConntrack()
	}
	if !settings.Enabled && !s.cleared {
		s.cleared = true
		if err := loader.Unload(settings.PinPath); err != nil {
			s.log.Warn("cannot remove an earlier agent's fast path; it falls idle within a minute", "error", err)
		}
		s.stopKeeper()
	}
	if settings.Enabled && s.programs == nil && !time.Now().Before(s.loadAt) {
		s.check(s.load())
	}
	if s.programs != nil && s.written == nil && synced {
		s.check(s.takeOver())
	}
	return s.written != nil
}

func (s *Switch) load() (err error) {
	hook := loader.HookFor(s.config.Settings.OVS.Datapath)
	settings := s.config.FastPath
	if s.config.Settings.Hint != 0 {
		if settings.MaxConnections, err = conntrack.Capacity(); err != nil {
			return err
		}
	}
	if s.programs, err = loader.Load(settings, hook); err != nil {
		return err
	}
	if s.config.Settings.OVS.Datapath == model.KernelDatapath {
		if err := s.watchOverload(); err != nil {
			return err
		}
	}
	s.status.reset(s.programs, "")
	s.log.Info("the fast path is loaded", "hook", hook, "pin_path", s.config.FastPath.PinPath)
	return nil
}

func (s *Switch) takeOver() error {
	writer, err := s.programs.Reset()
	if err != nil {
		return err
	}
	s.written = &written{
		maps: writer, hooks: newHooks(s.programs), transitCut: true, shortages: map[string]bool{},
		ports: map[model.PortID]*writtenPort{}, networks: map[model.NetworkID]*writtenNetwork{},
	}
	if hint := s.config.Settings.Hint; hint != 0 {
		if err := s.startReports(); err != nil {
			return err
		}
		if s.written.keeper, err = opening.Start(s.programs, loader.Terms{Hint: hint, Hybrid: s.isHybrid()}, s.config.Switchd, s.log); err != nil {
			return err
		}
		s.status.setKeeper(s.written.keeper)
	}
	s.markAll()
	s.markTunnels()
	s.probeDue = true
	return errors.Join(writer.KeepAlive(), s.followKillSwitch())
}

func (s *Switch) markAll() {
	for id := range s.ports {
		s.dirtyPorts[id] = true
	}
	for id := range s.networks {
		s.dirtyNetworks[id] = true
	}
}

func (s *Switch) markTunnels() {
	for tunnel := range s.tunnels {
		s.dirtyTunnels[tunnel] = true
	}
}

// Suspend ends the leases of ports that are about to change. It comes before OVS is changed. The caller then sets
// the ports as Revoking, and they stay suspended until it sets them again without.
func (s *Switch) Suspend(ports ...model.PortID) {
	if len(ports) == 0 && s.written == nil || !s.prepare(true) {
		return
	}
	var errs []error
	for _, id := range ports {
		errs = append(errs, s.suspendPort(id))
	}
	s.check(errors.Join(append(errs, s.releaseForHybrid(ports))...))
}

// Commit writes what has been set. It follows each pass that has left the integration bridge as planned. Until
// synced says that every port has been set, it only loads the programs.
func (s *Switch) Commit(ctx context.Context, synced bool, barriers Barriers) {
	for _, id := range s.arrivals.advance(barriers) {
		s.dirtyPorts[id] = true
	}
	if s.prepare(synced) {
		s.check(s.write(ctx))
	}
	s.makeWayForPolicing(ctx)
	if s.written == nil {
		clear(s.dirtyPorts)
		clear(s.dirtyNetworks)
		clear(s.dirtyTunnels)
		clear(s.dirtySets)
		clear(s.dirtyInterests)
	}
}

func (s *Switch) write(ctx context.Context) error {
	if err := errors.Join(s.updateNode(ctx), s.updateAddressSets()); err != nil {
		return err
	}
	for id := range s.dirtyPorts {
		if err := s.updatePort(id); err != nil {
			return err
		}
		s.dirtyInterests.Add(id)
	}
	clear(s.dirtyPorts)
	if err := errors.Join(s.updateInterests(), s.updateTunnels(), s.updateDVRMACs(), s.updateNetworks(), s.updateNeeds()); err != nil {
		return err
	}
	err := s.updateHooks()
	s.showLimits()
	if err != nil || !s.Idle() {
		return err
	}
	s.settleZones()
	return s.written.maps.Followed(s.written.hooks.killSwitch)
}

// Idle reports whether everything that can be accelerated is.
func (s *Switch) Idle() bool {
	return s.written == nil || len(s.dirtyPorts)+len(s.dirtyNetworks)+len(s.written.hooks.due) == 0
}

// Unfinished reports whether the last Commit has left work for another.
func (s *Switch) Unfinished() bool {
	return s.written != nil && (!s.Idle() || len(s.written.hooks.unchecked) > 0)
}

// Ticks says when to call Tick. It is nil without acceleration.
func (s *Switch) Ticks() <-chan time.Time { return s.ticks }

// Tick shows the programs that the agent is alive, and notices what an operator or a guest has done.
func (s *Switch) Tick(ctx context.Context) {
	if s.written == nil {
		return
	}
	s.probeDue = s.probeDue || s.written.node.settling()
	s.selfCheck(ctx)
	s.check(errors.Join(s.written.maps.KeepAlive(), s.followKillSwitch(), s.followTaps()))
}

// BridgesChanged has the next Commit look again at the bridges, their NICs and the underlay.
func (s *Switch) BridgesChanged() { s.probeDue, s.policingDue = true, true }

// CheckDrift has the next commits look for what changes without an event: pins, hooks, addresses and IPsec policies.
func (s *Switch) CheckDrift() {
	s.policingDue = true
	if s.written == nil {
		return
	}
	if err := s.programs.CheckPins(); err != nil {
		s.check(err)
		s.loadAt = time.Time{}
		return
	}
	s.probeDue = true
	s.written.hooks.checkAll()
	s.retryShortages()
}
