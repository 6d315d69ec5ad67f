package process

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/model"
)

func TestTheNetworkLogDoesNotFillItsDisk(t *testing.T) {
	folder := t.TempDir()
	if err := unix.Mount("log", folder, "tmpfs", 0, "size=1m"); err != nil {
		t.Fatalf("mount a small file system, which takes root: %v", err)
	}
	t.Cleanup(func() {
		if err := unix.Unmount(folder, 0); err != nil {
			t.Error(err)
		}
	})
	path := filepath.Join(folder, "network.log")
	write, err := OpenNetworkLog(model.NetworkLogSettings{File: path}, "agent", "firewall")
	for records := 0; err == nil && records < 2000; records++ {
		err = write(time.Now(), strings.Repeat("x", 1000))
	}
	if err == nil || !strings.Contains(err.Error(), "nearly full") {
		t.Fatalf("two megabytes of records end with %v", err)
	}
	if err := os.WriteFile(filepath.Join(folder, "other"), make([]byte, 32<<10), 0o600); err != nil {
		t.Errorf("another program finds no room: %v", err)
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	if err := write(time.Now(), "again"); err != nil {
		t.Errorf("with room again: %v", err)
	}
}
