package netns

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/child"
)

// commandTimeout is long because a wrapper may have to start a container.
const commandTimeout = 2 * time.Minute

// Run runs a program in the namespace and returns what it printed. The program dies with this process: an orphan could
// commit its input after the next process has written something newer.
func (ns *Namespace) Run(ctx context.Context, input, program string, args ...string) (stdout, stderr string, err error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	stdin, err := child.Input("input", []byte(input))
	if err != nil {
		return "", "", commandError(program, err, "")
	}
	defer stdin.Close()
	var out, diagnostics bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdin, &out, &diagnostics, time.Second
	err = ns.Do(func() error { return child.Run(cmd) })
	return out.String(), diagnostics.String(), commandError(program, err, diagnostics.String())
}

// Detach runs a program as root, in a session of its own, so that it may leave a daemon behind in the namespace.
// The variables are added to its environment.
func (ns *Namespace) Detach(ctx context.Context, variables []string, program string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	// Unlike a pipe, a file does not kill a daemon that still writes to it when the agent has gone.
	fd, err := unix.MemfdCreate("output", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	output := os.NewFile(uintptr(fd), "output")
	defer output.Close()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), variables...), output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: asRoot()}
	if err = ns.Do(cmd.Start); err == nil {
		err = cmd.Wait()
	}
	const maxOutput = 4096
	printed, _ := io.ReadAll(io.NewSectionReader(output, 0, maxOutput)) // It only adorns the error.
	return commandError(program, err, string(printed))
}

// asRoot returns the credential for daemons and their kill scripts. A daemon loses its capabilities only when it
// changes from root to its own user: started as the agent's, it would face tenants with all that the agent may do.
func asRoot() *syscall.Credential {
	if os.Geteuid() == 0 {
		return nil
	}
	return &syscall.Credential{}
}

func commandError(program string, err error, output string) error {
	if err == nil {
		return nil
	}
	if output = strings.Join(strings.Fields(output), " "); output != "" {
		return fmt.Errorf("%s: %w: %s", program, err, output)
	}
	return fmt.Errorf("%s: %w", program, err)
}
