package lab

import "syscall"

// KillGroup is Kill for a daemon that has workers or runs under a script: it also ends those of its descendants that
// have not left its process group.
func (p *Process) KillGroup() {
	if p.Exited() == nil {
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL) // Fails only if they have ended.
	}
	<-p.done
}
