package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"shunt/agent/admin"
	"shunt/agent/process"
	"shunt/loader"
)

// privileges records what this process lacks for the agent and for its fast path. It speaks for an agent that is
// started in the same way.
func (c *checker) privileges() {
	const (
		subject = "privileges"
		fix     = "add the capabilities to the unit or the container, and run this check with them too"
	)
	forAgent, forFastPath := c.RequireCapabilities(), error(nil)
	if c.agent == admin.L2 {
		forFastPath = process.RequireFastPathCapabilities()
	}
	if forAgent != nil {
		c.fail(subject, forAgent.Error(), fix)
	}
	if forFastPath != nil {
		c.slow(subject, forFastPath.Error(), fix)
	}
	if forAgent == nil && forFastPath == nil {
		c.pass(subject, "no capability is missing")
	}
}

// writable checks a folder that the agent writes to, and would create.
func (c *checker) writable(option, folder string) {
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
func (c *checker) program(severity Severity, name, purpose string) bool {
	_, err := exec.LookPath(name)
	if err != nil {
		c.add(severity, "programs", fmt.Sprintf("%s is not in PATH; it %s", name, purpose), "install it, or add its folder to the agent's PATH")
	}
	return err == nil
}

// slow records why nothing can be accelerated. The agents work without, but not as they were asked to.
func (c *checker) slow(subject, text, fix string) {
	c.add(errorIf(c.FastPath.Enabled), subject, text, fix)
	c.slowReason = cmp.Or(c.slowReason, "see "+subject)
}

func (c *checker) loadPrograms() {
	hook := loader.HookFor(c.Switch.OVS.Datapath)
	if err := loader.Probe(c.FastPath, hook); err != nil {
		c.slow("kernel", err.Error(), "grant what is missing or upgrade the kernel; until then all traffic takes OVS")
	} else {
		c.pass("kernel", fmt.Sprintf("the fast path's programs load (%s hook)", hook))
	}
}

func (c *checker) pinPath() {
	const subject = "bpffs"
	path := c.FastPath.PinPath
	if err := loader.CheckPinPath(path); err != nil {
		c.slow(subject, err.Error(), "in a container, mount the host's /sys/fs/bpf into both agents")
	} else if err := mayWrite(path); err != nil {
		c.slow(subject, fmt.Sprintf("cannot write to %s: %v", path, err), "create the folder for the agent's user, and mount it read-write")
	} else {
		c.pass(subject, path+" is on a BPF file system")
	}
}

// acceleration sums up what would take the fast path. It obeys the kill switch, which outlasts the agents.
func (c *checker) acceleration(fast, all int, things string, limits []string) {
	const subject = "fast path"
	if killSwitch, _, err := loader.ReadSwitches(c.FastPath.PinPath); err == nil && killSwitch.Mode != loader.On {
		c.warn(subject, killSwitch.Mode.Reason(), "run shunt fastpath on")
		c.slowReason = cmp.Or(c.slowReason, killSwitch.Mode.Reason())
	}
	text := fmt.Sprintf("%d of %d %s would be accelerated", fast, all, things)
	if c.slowReason != "" {
		text = fmt.Sprintf("0 of %d %s would be accelerated: %s", all, things, c.slowReason)
	} else if !c.FastPath.Enabled {
		text += ", given --accelerate or [fastpath] enabled = true"
	}
	c.pass(subject, text)
	for _, limit := range limits {
		c.warn(subject, limit, "remove the cause to accelerate this traffic; it is carried correctly as it is")
	}
}
