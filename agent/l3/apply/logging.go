package apply

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/nflog"
	"shunt/agent/model"
)

// A PacketLog takes what routers' rules log. Its methods are called on a goroutine of each namespace's, and must not
// block.
type PacketLog interface {
	Add(at model.LogPoint, frame []byte)
	LeaveOut(count uint64)
}

// LogTo must be called before a router is applied, if at all.
func (n *Node) LogTo(log PacketLog) { n.packetLog = log }

// A logReader reads what the rules of one namespace log.
type logReader struct {
	*nflog.Reader
	// namespace tells the one that is read from a later one of its name.
	namespace fs.FileInfo
	points    atomic.Pointer[map[string]model.LogPoint]
	failed    atomic.Bool
}

// compareLogging comes before the rules are written, so that none logs unheard. A new reader lasts until ctx ends.
func (p *pass) compareLogging(ctx context.Context) error {
	p.Step(func() error {
		name, points := p.plan.Name, p.plan.Logged
		if len(points) == 0 || p.node.packetLog == nil {
			p.stopLogging(name)
			return nil
		}
		file, err := os.Stat(filepath.Join(netns.Dir, name))
		if err != nil {
			return err
		}
		if old := p.logReaders[name]; old != nil && !old.failed.Load() && os.SameFile(old.namespace, file) {
			old.points.Store(&points)
			return nil
		}
		p.stopLogging(name)
		reader := &logReader{namespace: file}
		if reader.Reader, err = nflog.Listen(p.NS, plan.LogGroup); err != nil {
			return err
		}
		reader.points.Store(&points)
		p.logReaders[name] = reader
		node := p.node
		node.background.Go(func() {
			defer context.AfterFunc(ctx, reader.Close)()
			if err := reader.run(node.packetLog); err != nil {
				reader.failed.Store(true)
				node.log.Warn("cannot read what a router logs; trying again at its next check", "namespace", name, "error", err)
			}
		})
		return nil
	})
	return nil
}

func (r *logReader) run(log PacketLog) error {
	return r.Run(func(packet nflog.Packet) {
		if point, wanted := (*r.points.Load())[packet.Prefix]; wanted {
			log.Add(point, packet.Frame)
		}
	}, func() { log.LeaveOut(1) })
}

func (r *Router) stopLogging(namespace string) {
	if reader := r.logReaders[namespace]; reader != nil {
		reader.Close()
		delete(r.logReaders, namespace)
	}
}
