package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"shunt/maps"
)

const linksFolder = "links"

func linkPath(pinPath string, ifindex maps.Ifindex, at point) string {
	return filepath.Join(pinPath, linksFolder, fmt.Sprintf("%d-%s", ifindex, at))
}

// pinLink points the link pinned at path to program, or pins a new one if there is none on the device.
func pinLink(path string, ifindex maps.Ifindex, program *ebpf.Program, create func() (link.Link, error)) error {
	linked, err := linkedProgram(path, ifindex)
	if err != nil {
		return err
	}
	if linked != 0 {
		return updateLink(path, linked, program)
	}
	if err := unpinLink(path); err != nil {
		return err
	}
	created, err := create()
	if err != nil {
		return err
	}
	defer created.Close()
	return created.Pin(path)
}

// linkedProgram returns the program that the link pinned at path runs on the device, or zero.
func linkedProgram(path string, ifindex maps.Ifindex) (ebpf.ProgramID, error) {
	pinned, err := link.LoadPinnedLink(path, nil)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer pinned.Close()
	info, err := pinned.Info()
	// A link outlives its device, and then names none.
	if err != nil || linkDevice(info) != ifindex {
		return 0, err
	}
	return info.Program, nil
}

func updateLink(path string, linked ebpf.ProgramID, program *ebpf.Program) error {
	if id, err := programID(program); err != nil || id == linked {
		return err
	}
	pinned, err := link.LoadPinnedLink(path, nil)
	if err != nil {
		return err
	}
	defer pinned.Close()
	return pinned.Update(program)
}

func linkDevice(info *link.Info) maps.Ifindex {
	if tcx := info.TCX(); tcx != nil {
		return maps.Ifindex(tcx.Ifindex)
	}
	if xdp := info.XDP(); xdp != nil {
		return maps.Ifindex(xdp.Ifindex)
	}
	return 0
}

// unpinLink detaches the link first: the kernel takes its time over one that has merely lost its pin.
func unpinLink(path string) error {
	pinned, err := link.LoadPinnedLink(path, nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("open the link %s: %w", path, err)
	}
	defer pinned.Close()
	if err := errors.Join(pinned.Detach(), pinned.Unpin()); err != nil {
		return fmt.Errorf("detach the link %s: %w", path, err)
	}
	return nil
}

func unpinLinksBut(pinPath string, keep func(maps.Ifindex) bool) error {
	folder := filepath.Join(pinPath, linksFolder)
	pins, err := os.ReadDir(folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("list the attachments: %w", err)
	}
	var errs []error
	for _, pin := range pins {
		number, _, _ := strings.Cut(pin.Name(), "-")
		ifindex, _ := strconv.ParseUint(number, 10, 32) // Another build's name may have no device, which none keeps.
		if !keep(maps.Ifindex(ifindex)) {
			errs = append(errs, unpinLink(filepath.Join(folder, pin.Name())))
		}
	}
	return errors.Join(errs...)
}
