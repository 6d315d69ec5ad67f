// Package files changes files in steps that can be repeated, and that a reader never sees half done.
package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Replace writes a file in one step, and makes its folder if need be.
func Replace(path, text string, mode fs.FileMode) error {
	temporary := path + ".new"
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), Remove(temporary)); err != nil {
		return err
	}
	if err := os.WriteFile(temporary, []byte(text), mode); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

// Remove removes a file if it exists.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
