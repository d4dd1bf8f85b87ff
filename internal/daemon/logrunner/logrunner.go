// Package logrunner stands in for /go-runner, the entry point of Kubernetes'
// images, which runs a command with its output sent to a log file.
package logrunner

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Name is what the program must be called to act as the runner.
const Name = "go-runner"

type options struct {
	logFile        string
	alsoStdout     bool
	redirectStderr bool
	flushInterval  time.Duration
	maxSize        resource.QuantityValue
	maxAge         time.Duration
}

// Main runs the command in args, after the runner's own flags, and returns its
// exit status.
func Main(args []string) int {
	var o options
	flags := flag.NewFlagSet(Name, flag.ExitOnError)
	flags.StringVar(&o.logFile, "log-file", "", "Append the command's output to this file.")
	flags.BoolVar(&o.alsoStdout, "also-stdout", false, "With -log-file, write to standard output too.")
	flags.BoolVar(&o.redirectStderr, "redirect-stderr", true, "Treat standard error like standard output.")
	flags.DurationVar(&o.flushInterval, "flush-interval", 0, "Flush the log file to disk this often.")
	flags.Var(&o.maxSize, "log-file-size", "Start a new log file at this size, such as 100Mi.")
	flags.DurationVar(&o.maxAge, "log-file-age", 0, "With -log-file-size, remove earlier log files older than this.")
	_ = flags.Parse(args) // It exits on an error.

	err := o.run(flags.Args())
	if err == nil {
		return 0
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() > 0 {
		return exit.ExitCode()
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", Name, err)
	return 1
}

func (o *options) run(command []string) error {
	if len(command) == 0 {
		return fmt.Errorf("no command to run; try: %s [flags] kube-proxy --help", Name)
	}
	cmd := exec.Command(command[0], command[1:]...)
	if cmd.Err != nil {
		return cmd.Err
	}
	if o.logFile == "" {
		return o.become(cmd)
	}
	log, err := openLog(o.logFile, o.maxSize.Value(), o.maxAge)
	if err != nil {
		return err
	}
	defer log.close()

	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, log, os.Stderr
	if o.alsoStdout {
		cmd.Stdout = io.MultiWriter(log, os.Stdout)
	}
	if o.redirectStderr {
		cmd.Stderr = cmd.Stdout
	}
	return o.supervise(cmd, log)
}

// become replaces this process with cmd: with nothing to copy, a second process
// would only cost memory.
func (o *options) become(cmd *exec.Cmd) error {
	if o.redirectStderr {
		if err := unix.Dup3(unix.Stdout, unix.Stderr, 0); err != nil {
			return fmt.Errorf("redirect standard error: %w", err)
		}
	}
	return fmt.Errorf("run %s: %w", cmd.Path, unix.Exec(cmd.Path, cmd.Args, os.Environ()))
}

// supervise runs cmd to its end, and passes signals on to it.
func (o *options) supervise(cmd *exec.Cmd, log *logFile) error {
	runtime.LockOSThread() // Pdeathsig follows the thread that forked.
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGTERM}
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT)
	defer signal.Stop(signals)
	if err := cmd.Start(); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	flush := time.Tick(o.flushInterval) // Never, if the interval is 0.
	for {
		select {
		case s := <-signals:
			_ = cmd.Process.Signal(s) // It may have just exited.
		case <-flush:
			log.sync()
		case err := <-done:
			return err
		}
	}
}
