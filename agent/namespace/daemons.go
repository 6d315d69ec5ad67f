package namespace

import (
	"context"
	"io/fs"
	"os"

	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
)

// CompareDaemons starts, reloads or stops each daemon, as its Config says.
func (p *Pass) CompareDaemons(ctx context.Context, daemons ...model.Daemon) {
	for _, d := range daemons {
		p.CompareDaemon(d, func() error { return p.node.Daemons.Apply(ctx, p.NS, d) })
	}
}

// StopDaemons is CompareDaemons as if none had a Config.
func (p *Pass) StopDaemons(ctx context.Context, daemons ...model.Daemon) {
	for _, d := range daemons {
		d.Config = ""
		p.CompareDaemons(ctx, d)
	}
}

// CompareDaemon adds a step that calls apply, and reports true, unless the daemon is wanted and runs as it should.
func (p *Pass) CompareDaemon(d model.Daemon, apply func() error) (differs bool) {
	switch running, wanted := daemon.PID(d) != 0, d.Config != ""; {
	case !wanted && !running:
		p.Step(apply) // It may have left files.
	case !wanted:
		p.Change(model.Remove, "daemon", string(d.Service), apply)
	case !running:
		p.Change(model.Add, "daemon", string(d.Service), apply)
	case !daemon.Current(d):
		p.Change(model.Alter, "daemon", string(d.Service), apply)
	case daemon.Exposed(d):
		p.Change(model.Alter, "file", d.ConfigFile+" readable by its owner only", apply)
	default:
		return false
	}
	return true
}

// Holds takes a file that cannot be read for one that differs.
func Holds(path, text string) bool {
	have, _ := os.ReadFile(path)
	return string(have) == text
}

// CompareFile replaces a file that does not hold text.
func (p *Pass) CompareFile(path, text string, mode fs.FileMode) {
	if !Holds(path, text) {
		p.Change(model.Alter, "file", path, func() error { return files.Replace(path, text, mode) })
	}
}
