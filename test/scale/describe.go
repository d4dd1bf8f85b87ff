package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/scale/bench"
	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

// pathFlags say nothing about the method, and stay out of results that may be published.
var pathFlags = []string{"out", "sluice", "upstream", "cache", "help"}

// describeRun notes what a reader needs to repeat the run.
func describeRun(cmd *cobra.Command, options bench.Options) (run results.Run, err error) {
	run = results.Run{Started: time.Now(), Settings: map[string]string{}}
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if slices.Contains(pathFlags, f.Name) {
			return
		}
		run.Settings[f.Name] = strings.Trim(f.Value.String(), "[]")
		if f.Changed {
			run.Args = append(run.Args, "--"+f.Name+"="+run.Settings[f.Name])
		}
	})
	run.Load, err = usage.MachineLoad(300 * time.Millisecond)
	if err != nil {
		return run, err
	}
	run.Machine, err = describeMachine()
	if err != nil {
		return run, err
	}
	programs := []bench.Proxy{
		{Name: "API server", Binary: "kube-apiserver"}, {Name: "iptables", Binary: "iptables-nft"},
	}
	for _, p := range append(programs, options.Proxies...) {
		version, err := bench.Version(cmd.Context(), p.Binary)
		if err != nil {
			return run, err
		}
		run.Versions = append(run.Versions, p.Name+": "+version)
	}
	return run, nil
}

func describeMachine() (string, error) {
	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return "", err
	}
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	model := runtime.GOARCH
	if cpus, err := fs.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
		model = cpus[0].ModelName
	}
	machine := fmt.Sprintf("%d cores of %s, Linux %s", runtime.NumCPU(), model,
		unix.ByteSliceToString(system.Release[:]))
	if users, err := os.ReadFile("/proc/self/uid_map"); err == nil && !strings.Contains(string(users), "4294967295") {
		machine += ", in a user namespace"
	}
	return machine, nil
}
