package topology

import (
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"

	"shunt/agent/model"
)

// LoadFor reads the topology at path, and checks that host is one of its nodes.
func LoadFor(path, host string) (*File, error) {
	file, err := Load(path)
	if err != nil {
		return nil, err
	}
	if file.Node(host) == nil {
		names := make([]string, len(file.Nodes))
		for i, node := range file.Nodes {
			names[i] = node.Name
		}
		return nil, fmt.Errorf("%s has no node called %q; set [DEFAULT] host to one of: %s",
			path, host, strings.Join(names, ", "))
	}
	return file, nil
}

// A loader keeps the last good version of a node's topology. Only Status may be called from other goroutines.
type loader struct {
	path, host string
	log        *slog.Logger
	file       *File
	// fits, unless it is nil, says why the running agent cannot follow a file.
	fits func(*File) error
	// revision counts the successful loads.
	revision uint64
	refusal  atomic.Pointer[string]
}

func newLoader(path, host string, log *slog.Logger) (*loader, error) {
	file, err := LoadFor(path, host)
	if err != nil {
		return nil, err
	}
	return &loader{path: path, host: host, log: log, file: file, revision: 1}, nil
}

// reload reads the file again, and reports whether it was good.
func (l *loader) reload() bool {
	file, err := LoadFor(l.path, l.host)
	if err == nil {
		err = l.checkTunnelAddress(file)
	}
	if err == nil && l.fits != nil {
		err = l.fits(file)
	}
	if err != nil {
		l.refusal.Store(new(err.Error()))
		l.log.Error("topology refused; the last good one stays in force", "revision", l.revision, "error", err)
		return false
	}
	l.file = file
	l.revision++
	l.refusal.Store(nil)
	l.log.Info("topology reloaded", "path", l.path, "revision", l.revision)
	return true
}

// checkTunnelAddress refuses to move this end of the tunnels, because local_ip is fixed when the agent starts.
func (l *loader) checkTunnelAddress(file *File) error {
	if file.Node(l.host).TunnelAddress != l.file.Node(l.host).TunnelAddress {
		return fmt.Errorf("%s: the tunnel_address of %s has changed; restart its agent to apply that", l.path, l.host)
	}
	return nil
}

// Status says which file is in use, and why its last reload was refused.
func (l *loader) Status() model.SourceStatus {
	status := model.SourceStatus{Kind: "topology", Location: l.path, Connected: true}
	if refusal := l.refusal.Load(); refusal != nil {
		status.Error = *refusal
	}
	return status
}
