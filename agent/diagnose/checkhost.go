package diagnose

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/loader"
)

// Privileges records what this process lacks for the agent and for its fast path. It speaks for an agent that is
// started in the same way.
func (c Checker) Privileges(forAgent, forFastPath error, fastPath model.FastPathSettings) {
	const (
		subject = "privileges"
		fix     = "add the capabilities to the unit or the container, and run this check with them too"
	)
	if forAgent != nil {
		c.fail(subject, forAgent.Error(), fix)
	}
	if forFastPath != nil {
		c.add(fastPathSeverity(fastPath), subject, forFastPath.Error(), fix)
	}
	if forAgent == nil && forFastPath == nil {
		c.pass(subject, "no capability is missing")
	}
}

// writable checks a folder that the agent writes to, and would create.
func (c Checker) writable(option, folder string) {
	if err := mayWrite(folder); err != nil {
		c.fail("folders", fmt.Sprintf("cannot write to %s: %v", folder, err),
			"create it for the agent's user, mount it read-write, or change "+option)
	}
}

func mayWrite(path string) error {
	err := unix.Faccessat2(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS)
	if errors.Is(err, fs.ErrNotExist) && path != filepath.Dir(path) {
		return mayWrite(filepath.Dir(path))
	}
	return err
}

// program reports whether a program is installed, and records a finding if it is not.
func (c Checker) program(severity Severity, name, purpose string) bool {
	_, err := exec.LookPath(name)
	if err != nil {
		c.add(severity, "programs", fmt.Sprintf("%s is not in PATH; it %s", name, purpose), "install it, or add its folder to the agent's PATH")
	}
	return err == nil
}

// fastPathSeverity is that of an obstacle to acceleration. The agents work without, but not as they were asked to.
func fastPathSeverity(settings model.FastPathSettings) Severity {
	if settings.Enabled {
		return SeverityError
	}
	return SeverityWarning
}

func (c Checker) kernel(settings model.FastPathSettings, datapath model.Datapath) {
	hook := loader.HookFor(datapath)
	if err := loader.Probe(settings, hook); err != nil {
		c.add(fastPathSeverity(settings), "kernel", err.Error(), "grant what is missing or upgrade the kernel; until then all traffic takes OVS")
	} else {
		c.pass("kernel", fmt.Sprintf("the fast path's programs load (%s hook)", hook))
	}
}

func (c Checker) pinPath(settings model.FastPathSettings) {
	const subject = "bpffs"
	if err := loader.CheckPinPath(settings.PinPath); err != nil {
		c.add(fastPathSeverity(settings), subject, err.Error(), "in a container, mount the host's /sys/fs/bpf into both agents")
	} else if err := mayWrite(settings.PinPath); err != nil {
		c.add(fastPathSeverity(settings), subject, fmt.Sprintf("cannot write to %s: %v", settings.PinPath, err),
			"create the folder for the agent's user, and mount it read-write")
	} else {
		c.pass(subject, settings.PinPath+" is on a BPF file system")
	}
}

// acceleration sums up what would take the fast path.
func (c Checker) acceleration(settings model.FastPathSettings, fast, all int, things string, limits []string) {
	const subject = "fast path"
	text := fmt.Sprintf("%d of %d %s would be accelerated", fast, all, things)
	if !settings.Enabled {
		text += ", given --accelerate or [fastpath] enabled = true"
	}
	c.pass(subject, text)
	for _, limit := range limits {
		c.warn(subject, limit, "remove the cause to accelerate this traffic; it is carried correctly as it is")
	}
}
