package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// routersFolder has a folder for each router, which holds its links as the pin path holds the node's.
const routersFolder = "routers"

// A stub is the program of one hook of a router's device. It says which device that is, and goes on to a shared program.
type stub struct {
	maps.RouterDevice
	zone   model.Zone
	router maps.RouterKey
	at     point
	// pays is for the filter that follows the device's policers.
	pays bool
}

func (s stub) load(programs *ebpf.Map) (*ebpf.Program, error) {
	const controlBlock, pass = 48, -1 // The offset of cb in struct __sk_buff, and TC_ACT_UNSPEC.
	words := [bpf.ShuntRouterDeviceDEVICE_IS_GATEWAY + 1]uint32{
		bpf.ShuntRouterDeviceDEVICE_NETWORK_LOW: uint32(s.Network), bpf.ShuntRouterDeviceDEVICE_NETWORK_HIGH: uint32(s.Network >> 32),
		bpf.ShuntRouterDeviceDEVICE_ZONE: uint32(s.zone), bpf.ShuntRouterDeviceDEVICE_ROUTER: uint32(s.router),
	}
	if s.Gateway {
		words[bpf.ShuntRouterDeviceDEVICE_IS_GATEWAY] = 1
	}
	next, out := bpf.ShuntSharedProgramPROGRAM_ROUTER_IN, bpf.ShuntSharedProgramPROGRAM_ROUTER_OUT
	if s.pays {
		next, out = bpf.ShuntSharedProgramPROGRAM_LIMIT_IN, bpf.ShuntSharedProgramPROGRAM_LIMIT_OUT
	}
	if s.at == tcEgress {
		next = out
	}
	var code asm.Instructions
	for i, word := range words {
		code = append(code, asm.Mov.Imm32(asm.R2, int32(word)), asm.StoreMem(asm.R1, int16(controlBlock+4*i), asm.R2, asm.Word))
	}
	code = append(code, asm.LoadMapPtr(asm.R2, programs.FD()), asm.Mov.Imm(asm.R3, int32(next)), asm.FnTailCall.Call(),
		asm.Mov.Imm(asm.R0, pass), asm.Return())
	return ebpf.NewProgram(&ebpf.ProgramSpec{Name: "shunt_router", Type: ebpf.SchedCLS, License: "Dual BSD/GPL", Instructions: code})
}

// routerHooks are those of one router. They outlast the agent, since the ports behind them still need their hints.
type routerHooks struct {
	attacher
	stubs       map[stub]*ebpf.Program
	budgetStubs map[point]*ebpf.Program
}

func newRouterHooks(pinPath string, router maps.RouterKey) *routerHooks {
	folder := filepath.Join(pinPath, routersFolder, fmt.Sprintf("%08x", uint32(router)))
	return &routerHooks{attacher: attacher{pinPath: folder}, budgetStubs: map[point]*ebpf.Program{}}
}

// attach hooks the devices in the current namespace, and returns those that then have their hooks.
func (h *routerHooks) attach(devices []maps.RouterDevice, zone model.Zone, router maps.RouterKey, programs *ebpf.Map) (hooked []maps.RouterDevice, err error) {
	if err := os.MkdirAll(filepath.Join(h.pinPath, linksFolder), 0o700); err != nil {
		return nil, err
	}
	old, present := routerHooks{stubs: h.stubs}, map[maps.Ifindex]bool{}
	defer old.close()
	h.stubs = map[stub]*ebpf.Program{}
	hook := func(device maps.RouterDevice) error {
		link, err := netlink.LinkByName(device.Name)
		if err != nil {
			return err
		}
		ifindex := maps.Ifindex(link.Attrs().Index)
		present[ifindex] = true
		attach := h.attachTC
		if device.Gateway {
			attach = h.attachToGateway
		}
		// What the first hook disguises, the second has to restore.
		for _, at := range []point{tcEgress, tcIngress} {
			s := stub{RouterDevice: device, zone: zone, router: router, at: at}
			program := old.stubs[s]
			delete(old.stubs, s)
			if program == nil {
				if program, err = s.load(programs); err != nil {
					return err
				}
			}
			h.stubs[s] = program
			if err := attach(ifindex, at, program); err != nil {
				return err
			}
		}
		return nil
	}
	for _, device := range devices {
		if failure := hook(device); failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", device.Name, failure))
		} else {
			hooked = append(hooked, device)
		}
	}
	return hooked, errors.Join(err, unpinLinksBut(h.pinPath, func(ifindex maps.Ifindex) bool { return present[ifindex] }))
}

// keepingMarks returns the names of those devices in the current namespace from which a hint reaches the firewall.
func keepingMarks(devices []maps.RouterDevice) (names []string, err error) {
	for _, device := range devices {
		link, failure := netlink.LinkByName(device.Name)
		if failure == nil && device.Network != 0 && link.Type() == "veth" {
			failure = errors.New("a veth drops the marks that the firewall needs")
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", device.Name, failure))
		} else {
			names = append(names, device.Name)
		}
	}
	return names, err
}

// detach takes the hooks off the devices in the current namespace.
func (h *routerHooks) detach() error {
	h.close()
	h.stubs = nil
	return errors.Join(detachFiltersBut(func(maps.Ifindex) bool { return false }), detachFromPolicers(), unpinRouter(h.pinPath))
}

func (h *routerHooks) close() {
	for _, program := range h.stubs {
		program.Close()
	}
	for _, program := range h.budgetStubs {
		program.Close()
	}
	clear(h.budgetStubs)
}

// unpinRouter removes a router's folder.
func unpinRouter(folder string) error {
	return errors.Join(unpinLinksBut(folder, func(maps.Ifindex) bool { return false }), os.RemoveAll(folder))
}

func unpinRouterLinks(pinPath string) error {
	folders, err := os.ReadDir(filepath.Join(pinPath, routersFolder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, folder := range folders {
		err = errors.Join(err, unpinRouter(filepath.Join(pinPath, routersFolder, folder.Name())))
	}
	return err
}

// detachFromRouters enters only the namespaces of routers that have had hooks.
func detachFromRouters(pinPath string) error {
	hadHooks := func(router maps.RouterKey) bool { return hasPin(newRouterHooks(pinPath, router).pinPath, linksFolder) }
	err := InRouters(hadHooks, func(router maps.RouterKey) error { return newRouterHooks(pinPath, router).detach() })
	return errors.Join(err, unpinRouterLinks(pinPath))
}
