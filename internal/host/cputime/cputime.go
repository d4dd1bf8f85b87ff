// Package cputime measures work by its CPU time. Unlike wall time, that does not
// grow when the node is busy.
package cputime

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Of runs work, and returns the CPU time of its goroutine, in the kernel too.
func Of(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before := threadTime()
	work()
	return threadTime() - before
}

func threadTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t) // Every Linux has this clock.
	return time.Duration(t.Nano())
}
