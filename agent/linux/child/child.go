// Package child runs the programs that write to the node for an agent, such as ovs-ofctl and iptables-restore, so that
// none outlives it. One that did could commit its change after the next agent has written a newer one.
package child

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Run is cmd.Run, except that the kernel kills the program if this process dies. The program starts in the namespaces
// of the calling thread. Run is not for daemons, which must go on without the agent.
func Run(cmd *exec.Cmd) error {
	// The signal is sent when the thread that started the program ends. Without the lock, another goroutine could
	// take that thread into a namespace and end it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	return cmd.Run()
}

// Input returns a file in memory with the given contents, for a program to read. A pipe ends wherever its writer dies,
// and the program would take a part of its input, or of a line, for the whole. The caller closes the file.
func Input(name string, contents []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create a file in memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if _, err := file.WriteAt(contents, 0); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
