// Package usage accounts for the CPU time and memory of a process together
// with its descendants, from /proc.
package usage

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	tick         = 10 * time.Millisecond // USER_HZ is 100 on every architecture that Go supports.
	peakInterval = 25 * time.Millisecond
)

// Sample is what a process has used so far.
type Sample struct {
	OwnCPU time.Duration
	CPU    time.Duration // With descendants, running or reaped.
	OwnRSS int64
	RSS    int64 // With descendants.
}

// Read samples a running process.
func Read(pid int) (Sample, error) {
	for {
		before, err := stat(pid)
		if err != nil {
			return Sample{}, err
		}
		own, err := OwnCPU(pid)
		if err != nil {
			return Sample{}, err
		}
		s := Sample{OwnCPU: own, CPU: own + reaped(before), OwnRSS: int64(before.ResidentMemory())}
		s.RSS = s.OwnRSS
		s.addChildren(pid)
		// A child that was reaped meanwhile may have been counted in neither place.
		if after, err := stat(pid); err != nil || reaped(after) == reaped(before) {
			return s, err
		}
	}
}

func (s *Sample) addChildren(pid int) {
	for _, child := range children(pid) {
		// Until it execs, a vforked child shows its parent's memory as its own.
		shared := executable(child) == executable(pid)
		used, err := Read(child)
		if err != nil {
			continue // It has ended, so its time shows in the parent.
		}
		s.CPU += used.CPU
		if !shared {
			s.RSS += used.RSS
		}
	}
}

// OwnCPU is the CPU time of all threads of a process, to the nanosecond.
func OwnCPU(pid int) (time.Duration, error) {
	const schedClock = 2 // As clock_getcpuclockid(3) builds the id.
	var t unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|schedClock), &t); err != nil {
		return 0, fmt.Errorf("CPU time of process %d: %w", pid, err)
	}
	return time.Duration(t.Nano()), nil
}

func stat(pid int) (procfs.ProcStat, error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return p.Stat()
}

func reaped(s procfs.ProcStat) time.Duration { return time.Duration(s.CUTime+s.CSTime) * tick }

func executable(pid int) string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)) // Empty once it has exited.
	return path
}

func children(pid int) []int {
	dir := fmt.Sprintf("/proc/%d/task", pid)
	threads, _ := os.ReadDir(dir) // The process may have ended.
	var pids []int
	for _, thread := range threads {
		text, _ := os.ReadFile(filepath.Join(dir, thread.Name(), "children")) // So may the thread.
		for field := range strings.FieldsSeq(string(text)) {
			if child, err := strconv.Atoi(field); err == nil {
				pids = append(pids, child)
			}
		}
	}
	return pids
}

// Supported reports an error if this kernel does not list a process's children.
func Supported() error {
	if _, err := os.Stat("/proc/thread-self/children"); err != nil {
		return fmt.Errorf("counting child processes needs a kernel with CONFIG_PROC_CHILDREN: %w", err)
	}
	return nil
}

// Peak is the most memory that the watched processes used, each with its descendants.
type Peak struct{ bytes atomic.Int64 }

// Bytes is the peak so far.
func (p *Peak) Bytes() int64 { return p.bytes.Load() }

// Watch samples a process until stop is called. Watch one at a time.
func (p *Peak) Watch(pid int) (stop func()) {
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		ticker := time.NewTicker(peakInterval)
		defer ticker.Stop()
		for {
			if s, err := Read(pid); err == nil {
				p.bytes.Store(max(p.bytes.Load(), s.RSS))
			}
			select {
			case <-done:
				return
			case <-ticker.C:
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}

// MachineLoad is the number of cores that were busy, on average, during the next d.
func MachineLoad(d time.Duration) (float64, error) {
	before, err := machineBusy()
	if err != nil {
		return 0, err
	}
	time.Sleep(d)
	after, err := machineBusy()
	return (after - before) / d.Seconds(), err
}

func machineBusy() (seconds float64, err error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	s, err := fs.Stat()
	t := s.CPUTotal
	return t.User + t.Nice + t.System + t.IRQ + t.SoftIRQ + t.Steal, err
}

// KernelMemory is what the whole machine's kernel has allocated and cannot reclaim.
func KernelMemory() (bytes int64, err error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	info, err := fs.Meminfo()
	for _, part := range []*uint64{info.SUnreclaimBytes, info.VmallocUsedBytes, info.PercpuBytes} {
		if part != nil {
			bytes += int64(*part)
		}
	}
	return bytes, err
}
