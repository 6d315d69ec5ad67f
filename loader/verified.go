package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
)

// verifiedFolder has the programs that use the pinned maps. With them, a restart does not wait for the verifier.
const verifiedFolder = "verified"

// loadCollection loads spec, but for the programs that are pinned already, and pins the others.
func loadCollection(spec *ebpf.CollectionSpec, pinPath string) (*ebpf.Collection, error) {
	folder := filepath.Join(pinPath, verifiedFolder)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return nil, fmt.Errorf("create the programs' folder: %w", err)
	}
	pinned := map[string]bool{}
	for name := range spec.Programs {
		if _, err := os.Stat(filepath.Join(folder, name)); !errors.Is(err, fs.ErrNotExist) {
			pinned[name] = true
			delete(spec.Programs, name)
		}
	}
	collection, err := newCollection(spec, pinPath)
	if err != nil {
		return nil, err
	}
	for name, program := range collection.Programs {
		err = errors.Join(err, program.Pin(filepath.Join(folder, name)))
	}
	for name := range pinned {
		program, openErr := ebpf.LoadPinnedProgram(filepath.Join(folder, name), nil)
		if err = errors.Join(err, openErr); openErr == nil {
			collection.Programs[name] = program
		}
	}
	if err != nil {
		collection.Close()
		return nil, fmt.Errorf("keep the programs in %s: %w", folder, err)
	}
	return collection, nil
}

// unpinVerified comes before the maps are replaced.
func unpinVerified(pinPath string) error {
	if err := os.RemoveAll(filepath.Join(pinPath, verifiedFolder)); err != nil {
		return fmt.Errorf("unpin the programs: %w", err)
	}
	return nil
}
