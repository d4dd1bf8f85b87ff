// Command scale measures Sluice, upstream's kube-proxy and any other proxy on
// the data of a large cluster. docs/benchmarking.md describes the method.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/bench"
	"github.com/sluice/sluice/test/scale/results"
)

func main() {
	lab.Enter()
	// Probes sleep in system calls. With spare Ps, none of them keeps an API write waiting.
	runtime.GOMAXPROCS(max(16, runtime.NumCPU()))
	debug.SetGCPercent(400)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:   "scale",
		Short: "Measure proxies on the data of a large cluster",
		Long: "Measure proxies in turn against a real API server, kernel and packets, in throw-away namespaces.\n" +
			"Figures are merged into those already in the output folder. See docs/benchmarking.md.",
		Example: "  make scale ARGS='--profiles=1000x15 --measure=start,change,churn,memory'\n" +
			"  make scale ARGS='--proxies=sluice-nft,patched=nft:/tmp/sluice --measure=change'",
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE:         func(cmd *cobra.Command, _ []string) error { return run(cmd, &f) },
	}
	f.register(cmd)
	return cmd
}

func run(cmd *cobra.Command, f *flags) error {
	options, err := f.resolve()
	if err != nil {
		return err
	}
	set, err := results.Load(f.out)
	if err != nil {
		return err
	}
	description, err := describeRun(cmd, options)
	if err != nil {
		return err
	}
	set.Runs = append(set.Runs, description)
	if err := set.Save(f.out); err != nil {
		return err
	}
	logf := func(format string, args ...any) {
		cmd.Printf("%5.0fs %s\n", time.Since(description.Started).Seconds(), fmt.Sprintf(format, args...))
	}
	var errSave error
	b := bench.Bench{Options: options, Logf: logf, Record: func(figure results.Figure) {
		logf("%s %s: %s", figure.Profile, figure.Proxy, figure.Line())
		set.Add(figure)
		errSave = set.Save(f.out)
	}}
	err = b.Run(cmd.Context())
	if errSave == nil {
		logf("the report, figures and charts are in %s", f.out)
	}
	return errors.Join(err, errSave)
}
