// Sluice is a drop-in replacement for kube-proxy in iptables mode.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/component-base/logs"

	"github.com/sluice/sluice/internal/daemon/logrunner"
)

func main() {
	switch name := filepath.Base(os.Args[0]); {
	case name == logrunner.Name:
		os.Exit(logrunner.Main(os.Args[1:]))
	case plainIPTables.MatchString(name):
		fmt.Fprintln(os.Stderr, "Error:", execIPTables(name, os.Args[1:]))
		os.Exit(1)
	}
	os.Exit(run())
}

// run executes the command line and returns the exit status.
func run() int {
	defer logs.FlushLogs()
	err := newRootCommand().ExecuteContext(context.Background())
	if err == nil {
		return 0
	}
	exit, ok := errors.AsType[exitError](err)
	if !ok {
		exit = exitError{code: 1, err: err}
	}
	if exit.err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
	}
	return exit.code
}
