package l2

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"shunt/agent/host"
	"shunt/agent/model"
	"shunt/loader"
)

const (
	// tickInterval is how often the agent shows a sign of life, reads the kill switch and expires reset connections.
	tickInterval = time.Second
	// reloadDelay is how long traffic stays on OVS alone after the fast path has failed.
	reloadDelay = time.Minute
)

// accelerator keeps the fast path in step with what the agent has wired. It runs on the agent's goroutine.
//
// It never fails a pass. If the fast path cannot be loaded or written, it is taken away whole and OVS carries on.
type accelerator struct {
	agent    *Agent
	settings model.FastPathSettings
	board    fastBoard
	ticks    <-chan time.Time
	links    host.LinkWatch

	// programs is nil while none are loaded; loadAt is then when to try.
	programs *loader.FastPath
	loadAt   time.Time
	// cleared says that an agent without acceleration has removed what an earlier one may have left.
	cleared bool
	// compiled is nil until the source has answered for every port. An earlier agent's entries serve until then.
	compiled *fastState

	dirtyPorts    set[*port]
	dirtyNetworks set[model.NetworkID]
	dirtyPeers    set[netip.Addr]
	// surveyDue says that what lies beyond the integration bridge has to be looked at again.
	surveyDue bool
}

// fastState is what the maps and hooks hold. It is thrown away with them.
type fastState struct {
	maps     *loader.Switch
	hooks    hooks
	survey   survey
	ports    map[model.PortID]*fastPort
	networks map[model.NetworkID]*fastNetwork
	// portSwitches has the ports that an operator has switched one by one.
	portSwitches map[model.PortID]bool
	dvrMACs      *model.DVRMACs
	// transitCut says that a router's port has been taken from the maps since routed leases were last ended.
	transitCut bool
}

func newAccelerator(a *Agent) *accelerator {
	f := &accelerator{agent: a, settings: a.options.FastPath}
	f.board.reset(nil, "acceleration is not configured")
	if f.settings.Enabled {
		f.ticks = time.Tick(tickInterval)
		f.board.reset(nil, "starting")
	}
	return f
}

// close leaves the programs attached, so that traffic stays fast through a restart.
func (f *accelerator) close() { f.letGo("stopping") }

func (f *accelerator) letGo(reason string) {
	f.board.reset(nil, reason)
	if f.programs != nil {
		f.programs.Close()
	}
	f.links.Close()
	f.programs, f.compiled = nil, nil
}

// check takes the fast path away if err is not nil.
func (f *accelerator) check(err error) {
	if err == nil {
		return
	}
	if f.programs != nil {
		_, resetErr := f.programs.Reset() // Ends every lease, even if the programs can no longer be found by their pins.
		err = errors.Join(err, resetErr)
	}
	f.agent.log.Warn("the fast path is not available; carrying on with OVS alone", "reason", errors.Join(err, loader.Unload(f.settings.PinPath)))
	f.letGo(err.Error())
	f.loadAt = time.Now().Add(reloadDelay)
}

// prepare loads the programs and takes charge of their maps when it is time, and reports whether that is done.
func (f *accelerator) prepare() bool {
	a := f.agent
	if !f.settings.Enabled && !f.cleared {
		f.cleared = true
		if err := loader.Unload(f.settings.PinPath); err != nil {
			a.log.Warn("cannot remove an earlier agent's fast path; it falls idle within a minute", "error", err)
		}
	}
	if f.settings.Enabled && f.programs == nil && !time.Now().Before(f.loadAt) {
		f.check(f.load())
	}
	if f.programs != nil && f.compiled == nil && a.desired.synced {
		f.check(f.takeOver())
	}
	return f.compiled != nil
}

func (f *accelerator) load() (err error) {
	hook := loader.HookFor(f.agent.settings.OVS.Datapath)
	if f.programs, err = loader.Load(f.settings, hook); err != nil {
		return err
	}
	f.board.reset(f.programs, "")
	f.agent.log.Info("the fast path is loaded", "hook", hook, "pin_path", f.settings.PinPath)
	return nil
}

func (f *accelerator) takeOver() error {
	writer, err := f.programs.Reset()
	if err != nil {
		return err
	}
	f.compiled = &fastState{
		maps: writer, hooks: newHooks(f.programs), transitCut: true,
		ports: map[model.PortID]*fastPort{}, networks: map[model.NetworkID]*fastNetwork{},
	}
	f.markAll()
	for peer := range f.agent.tunnels.ports {
		f.dirtyPeers.add(peer)
	}
	f.surveyDue = true
	return errors.Join(writer.KeepAlive(), f.followKillSwitch())
}

func (f *accelerator) markAll() {
	for _, p := range f.agent.ports {
		f.dirtyPorts.add(p)
	}
	for id := range f.agent.networksByID {
		f.dirtyNetworks.add(id)
	}
}

// suspend ends the leases of ports that are about to lose a permission. It comes before OVS is changed, and they
// stay suspended until their revocation is complete.
func (f *accelerator) suspend(ports set[model.PortID]) {
	if len(ports) == 0 || !f.prepare() {
		return
	}
	var errs []error
	for id := range ports {
		errs = append(errs, f.suspendPort(id))
	}
	f.check(errors.Join(errs...))
}

// reconcile follows a pass that has written the integration bridge.
func (f *accelerator) reconcile(ctx context.Context) {
	if f.prepare() {
		f.check(f.write(ctx))
	}
	if f.compiled == nil {
		f.dirtyPorts, f.dirtyNetworks, f.dirtyPeers = nil, nil, nil
	}
}

func (f *accelerator) write(ctx context.Context) error {
	if err := f.updateSurvey(ctx); err != nil {
		return err
	}
	for p := range f.dirtyPorts {
		if err := f.updatePort(p.id); err != nil {
			return err
		}
	}
	f.dirtyPorts = nil
	if err := errors.Join(f.updatePeers(), f.updateDVRMACs(), f.updateNetworks()); err != nil {
		return err
	}
	if f.updateHooks(ctx); !f.idle() {
		return nil
	}
	return f.compiled.maps.Followed(f.compiled.hooks.killSwitch)
}

// idle reports whether everything that can be accelerated is.
func (f *accelerator) idle() bool {
	return f.compiled == nil || len(f.dirtyPorts)+len(f.dirtyNetworks)+len(f.compiled.hooks.due) == 0
}

// unfinished returns a channel that is ready if the last pass has left work for another.
func (f *accelerator) unfinished(written bool) <-chan time.Time {
	if !written || f.compiled == nil || f.idle() && len(f.compiled.hooks.unchecked) == 0 {
		return nil
	}
	return time.After(0)
}

func (f *accelerator) tick() {
	if f.compiled == nil {
		return
	}
	resets, err := f.compiled.maps.Resets()
	f.expire(resets)
	f.check(errors.Join(err, f.compiled.maps.KeepAlive(), f.followKillSwitch(), f.followTaps()))
}

// checkDrift has the next passes look for what changes without an event: pins, hooks, addresses and IPsec policies.
func (f *accelerator) checkDrift() {
	if f.compiled == nil {
		return
	}
	if err := f.programs.CheckPins(); err != nil {
		f.check(err)
		f.loadAt = time.Time{}
		return
	}
	f.surveyDue = true
	f.compiled.hooks.checkAll()
}
