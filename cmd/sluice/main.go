// Sluice is a drop-in replacement for kube-proxy.
package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/component-base/logs"

	"github.com/sluice/sluice/internal/ask/cli"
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
	return cli.Execute(context.Background(), newRootCommand())
}
