package apply

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// serverDevice matches the names of the devices that are the agent's to remove.
var serverDevice = regexp.MustCompile(`^(` + plan.InternalPrefix + `|` + plan.VethPrefix + `)[\w.-]+$`)

// read takes a file that cannot be read for an empty one. If it matters, writing it will say what is wrong.
func read(folder, name string) string {
	text, _ := os.ReadFile(filepath.Join(folder, name))
	return string(text)
}

func (n *Network) readFolders() {
	if n.paths == nil {
		// Only the agent makes folders, and with many networks the search is dear.
		n.paths = set.Of[string]{}
		n.paths.Add(n.node.folders(string(n.id))...)
	}
	n.folders = nil
	for _, path := range set.Sorted(n.paths) {
		folder := plan.Folder{Path: path}
		if device := strings.TrimSpace(read(path, plan.InterfaceFile)); serverDevice.MatchString(device) {
			folder.Device = device
		}
		if router := model.RouterID(read(path, plan.RouterFile)); plan.CheckID(router) == nil {
			folder.ProxyRouter = router
		}
		n.folders = append(n.folders, folder)
	}
}

// compareRecord has a folder name its device and its proxy before they are made.
func (p *pass) compareRecord(folder plan.Folder) {
	p.paths.Add(folder.Path)
	p.CompareFile(filepath.Join(folder.Path, plan.InterfaceFile), folder.Device, 0o644)
	if router := filepath.Join(folder.Path, plan.RouterFile); folder.ProxyRouter != "" {
		p.CompareFile(router, string(folder.ProxyRouter), 0o644)
	} else if !namespace.Holds(router, "") {
		p.Change(model.Remove, "file", router, func() error { return files.Remove(router) })
	}
}

func (p *pass) hasServer(match func(plan.Server) bool) bool {
	return slices.ContainsFunc(p.plan.Servers, match)
}

func (p *pass) hasDevice(name string) bool {
	return p.hasServer(func(s plan.Server) bool { return s.Device == name })
}

// addRemovals takes away the daemons, devices and folders that the plan lacks. As the record of the others, a folder
// goes last.
func (p *pass) addRemovals(ctx context.Context) (stopped, cleared *namespace.Stage) {
	stale := slices.DeleteFunc(slices.Clone(p.folders), func(f plan.Folder) bool {
		return p.hasServer(func(s plan.Server) bool { return s.Path == f.Path })
	})
	stopped = p.Stage(func() error {
		for _, folder := range stale {
			p.StopDaemons(ctx, plan.Dnsmasq(folder.Path, p.node.settings))
		}
		for _, folder := range append([]plan.Folder{{}}, p.folders...) {
			if proxy := plan.Proxy(p.id, folder.ProxyRouter, p.node.settings); proxy.PIDFile != p.plan.Proxy.PIDFile {
				p.StopDaemons(ctx, proxy)
			}
		}
		return nil
	})
	unplugged := p.Stage(func() error { p.compareStaleDevices(ctx); return nil })
	return stopped, p.Stage(func() error {
		for _, folder := range stale {
			p.Change(model.Remove, "file", folder.Path, func() error { return p.removeFolder(folder.Path) })
		}
		return nil
	}, stopped, unplugged)
}

func (n *Network) removeFolder(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	delete(n.paths, path)
	delete(n.dnsmasqs, path)
	return nil
}

func (p *pass) compareStaleDevices(ctx context.Context) {
	for _, name := range set.Sorted(p.Links) {
		if link := p.Links[name]; serverDevice.MatchString(name) && !p.hasDevice(name) {
			p.Change(model.Remove, "device", name, func() error {
				// It stops answering here, even if Open vSwitch is away.
				return errors.Join(namespace.Unless(unix.ENODEV, p.NS.LinkSetDown(link)), p.Unplug(ctx, link))
			})
		}
	}
	// A reboot leaves a port in OVSDB, and its device in no namespace.
	for _, folder := range p.folders {
		port := folder.Device
		if strings.HasPrefix(port, plan.VethPrefix) {
			port = namespace.VethPeer(port)
		}
		if folder.Device != "" && p.Links[folder.Device] == nil && !p.hasDevice(folder.Device) {
			p.Step(func() error { return p.node.DB.DeletePort(ctx, port) })
		}
	}
}
