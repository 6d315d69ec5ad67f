package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"shunt/agent/model"
	"shunt/agent/router"
)

// conntrackdTurns are the commands with which conntrackd follows a change of state.
var conntrackdTurns = map[model.HAState][][]string{
	// Take charge of the connections that the kernel has from the last primary, and tell the other nodes of them.
	model.HAPrimary: {{"-R"}, {"-B"}},
	// Disown them, or their timing out here would delete them on the primary. Then ask it for what is new.
	model.HABackup: {{"-f", "internal"}, {"-n"}},
}

func (p *pass) applyConntrackd(ctx context.Context, e *router.Election, turned bool) error {
	daemon := e.Conntrackd
	if daemon.Config == "" {
		return p.node.stopDaemon(ctx, daemon)
	}
	if runningPID(daemon) == 0 || !configIsCurrent(daemon) {
		if err := p.startConntrackd(ctx, e); err != nil {
			return err
		}
	} else if !turned {
		return nil
	}
	for _, command := range conntrackdTurns[e.State] {
		if err := p.ns.detach(ctx, string(daemon.Service), append([]string{"-C", daemon.ConfigFile}, command...)...); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) startConntrackd(ctx context.Context, e *router.Election) error {
	p.Changed = true
	daemon := e.Conntrackd
	// An agent may have ended between starting one and finding it.
	if err := p.recordConntrackd(daemon); err != nil {
		return err
	}
	if err := p.node.stopDaemon(ctx, daemon); err != nil {
		return err
	}
	if err := errors.Join(removeFile(e.ConntrackdLock), removeFile(e.ConntrackdSocket), writeConfig(daemon)); err != nil {
		return err
	}
	if err := p.ns.detach(ctx, string(daemon.Service), daemon.Args...); err != nil {
		return err
	}
	if err := p.recordConntrackd(daemon); err != nil || runningPID(daemon) != 0 {
		return err
	}
	return fmt.Errorf("%s was started, but does not run; see the system log", daemon.Service)
}

// recordConntrackd writes the pidfile that conntrackd lacks, if one runs in the namespace.
func (p *pass) recordConntrackd(daemon router.Daemon) error {
	// Unlike ns/net, this file may be looked at in any user's process, and is as much a namespace's own.
	const token = "net/dev"
	var here os.FileInfo
	if err := p.ns.do(func() (err error) { here, err = os.Stat("/proc/thread-self/" + token); return err }); err != nil {
		return err
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		return err
	}
	for _, process := range processes {
		// A process may end at any moment, and is then not the one.
		if commandLine, _ := os.ReadFile(process + "/cmdline"); !strings.HasSuffix(string(commandLine), strings.Join(daemon.Args, "\x00")+"\x00") {
			continue
		}
		if there, err := os.Stat(process + "/" + token); err == nil && os.SameFile(here, there) {
			return replaceFile(daemon.PIDFile, filepath.Base(process), 0o644)
		}
	}
	return nil
}
