package kernel

import (
	"time"

	"golang.org/x/sys/unix"
)

// AwaitPackets returns when every packet that is passing the rules now has left them.
// That takes some milliseconds.
//
// A packet passes them as a reader under RCU, and a global memory barrier waits for all readers.
func AwaitPackets() {
	const global = 1 // MEMBARRIER_CMD_GLOBAL
	if _, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, global, 0, 0); errno != 0 {
		time.Sleep(20 * time.Millisecond) // A kernel with nohz_full refuses, as may a seccomp profile.
	}
}
