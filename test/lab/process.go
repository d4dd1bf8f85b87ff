package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// Process is a child with its output in a file. It dies with this program.
type Process struct {
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
}

// Start runs cmd inside the namespace, and logs to a new file in dir.
func (ns *Namespace) Start(cmd *exec.Cmd, dir string) (*Process, error) {
	log, err := os.CreateTemp(dir, "*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := ns.Do(cmd.Start); err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, logPath: log.Name(), done: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // ExitCode reports it.
		close(p.done)
	}()
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the process to end and returns its exit code, -1 after a signal.
func (p *Process) Wait(limit time.Duration) (int, error) {
	select {
	case <-p.done:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-time.After(limit):
		return 0, fmt.Errorf("%s still runs after %v", p.cmd.Path, limit)
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // It fails only once the process is gone.
}

// Stop sends SIGTERM and waits. A process that ignores it is killed, and reported.
func (p *Process) Stop() error {
	p.Signal(syscall.SIGTERM)
	_, err := p.Wait(30 * time.Second)
	p.Kill()
	return err
}

// Kill sends SIGKILL, to this process alone, and waits.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Log returns everything that the process has printed.
func (p *Process) Log() string {
	data, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(data)
}

// LogTail returns the last lines of Log.
func (p *Process) LogTail(lines int) string {
	all := strings.SplitAfter(p.Log(), "\n")
	return strings.Join(all[max(0, len(all)-lines-1):], "")
}

// Descriptors counts the process's open files.
func (p *Process) Descriptors() (int, error) {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID()))
	return len(entries), err
}

// await polls ready, and gives up early if the process ends.
func (p *Process) await(ctx context.Context, limit time.Duration, ready func() error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	err := Eventually(ctx, limit, func() error {
		if p.Exited() {
			cancel(errors.New(p.cmd.ProcessState.String()))
		}
		start := time.Now()
		err := ready()
		if err != nil { // Under emulation, constant asking would take most of the processor from the process.
			time.Sleep(min(4*time.Since(start), 4*time.Second))
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("%s is not ready: %w\n%s", p.cmd.Path, err, p.LogTail(30))
	}
	return nil
}
