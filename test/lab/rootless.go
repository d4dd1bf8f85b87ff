package lab

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netns"
)

// createRootless is a creator whose namespace belongs to a new user namespace. A
// program with threads cannot make one, so a child does, and lives as long as the cluster.
func (n *Node) createRootless() (netns.NsHandle, error) {
	holder := exec.Command("sleep", "infinity")
	holder.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
	}
	if err := holder.Start(); err != nil {
		return netns.None(), fmt.Errorf("create a user namespace: %w", err)
	}
	n.cluster.OnClose(func() {
		_ = holder.Process.Kill() // It fails only if the child is gone.
		_ = holder.Wait()         // It reports the signal.
	})
	n.launcher = []string{"nsenter", fmt.Sprint("--target=", holder.Process.Pid), "--user", "--preserve-credentials"}
	handle, err := netns.GetFromPid(holder.Process.Pid)
	if err != nil {
		return netns.None(), err
	}
	return handle, netns.Set(handle)
}
