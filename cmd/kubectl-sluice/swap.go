package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/text"
)

const swapHelp = `Replace kube-proxy by Sluice in kube-proxy's own DaemonSet, so with its settings,
in batches of 1, 2, 4 and more nodes.

Before a node's turn, compare and doctor run there in a privileged pod. After it,
Sluice must be ready and caught up, and the Services that answered before must
still answer. At the first failure it puts that batch back, and stops.

With --nodes or --selector it stops after those, as a canary. Its state is in the
cluster, so you can interrupt it and run it again. --undo restores kube-proxy and
the DaemonSet, from any point.

Exit status:
  0  the nodes have moved, or in a dry run nothing speaks against it
  1  it stopped, or would; or you declined
  2  bad command line, or no DaemonSet that it can work on
  3  the API server does not answer, or refuses`

type swapCommand struct {
	*cluster
	swap      fleet.SwapOptions
	output    *cli.Format
	undo, yes bool
}

func newSwapCommand(c *cluster) *cobra.Command {
	s := &swapCommand{cluster: c}
	cmd := &cobra.Command{
		Use:   "swap (--image IMAGE | --undo)",
		Short: "Replace kube-proxy by Sluice, node by node, or go back",
		Long:  swapHelp,
		Example: `  kubectl sluice swap --image registry.example/sluice:v1 --dry-run
  kubectl sluice swap --image registry.example/sluice:v1 --nodes worker-1
  kubectl sluice swap --image registry.example/sluice:v1
  kubectl sluice swap --undo`,
		Args: cobra.NoArgs,
		RunE: s.run,
	}
	s.output = cli.AddOutputFlag(cmd)
	c.addFleetFlags(cmd)
	flags, o := cmd.Flags(), &s.swap
	flags.Lookup("selector").Usage = "Move only the nodes that match this label selector"
	flags.StringVar(&o.Image, "image", "", "Sluice's image")
	flags.BoolVar(&s.undo, "undo", false, "Go back to kube-proxy")
	flags.StringSliceVar(&o.Only, "nodes", nil, "Move only these nodes")
	flags.BoolVar(&o.DryRun, "dry-run", false, "Show the plan and every node's findings, and change no proxy")
	flags.BoolVarP(&s.yes, "yes", "y", false, "Do not ask before the first change")
	flags.StringSliceVar(&o.Accept, "accept", nil, "The names of findings that shall not stop the swap")
	flags.IntVar(&o.MaxBatch, "max-batch", 32, "The most nodes to move at once")
	flags.DurationVar(&o.Timeout, "timeout", 3*time.Minute, "How long a node's proxy may take to end, or to catch up")
	flags.StringVar(&o.DaemonSet, "daemonset", "kube-proxy",
		"kube-proxy's DaemonSet, in kube-system or the namespace of --proxy-namespace")
	return cmd
}

func (s *swapCommand) run(cmd *cobra.Command, _ []string) error {
	o, flags := s.swap, cmd.Flags()
	switch {
	case s.undo == (o.Image != ""):
		return errors.New("give either --image, with Sluice's image, or --undo")
	case strings.ContainsAny(o.Image, " \t\n"):
		return errors.New("--image has a space in it")
	case flags.Changed("nodes") && flags.Changed("selector"):
		return errors.New("give either --nodes or --selector")
	// An unset variable in a script must not turn a canary into a full swap.
	case flags.Changed("nodes") && len(o.Only) == 0,
		flags.Changed("selector") && strings.TrimSpace(s.options.NodeSelector) == "":
		return errors.New("the choice of nodes is empty: to move all, leave the flag out")
	}
	if err := cmp.Or(cli.Positive("max-batch", o.MaxBatch), cli.Positive("timeout", o.Timeout)); err != nil {
		return err
	}
	client, err := s.connect()
	if err != nil {
		return err
	}
	o.Log = text.NewPrinter(cmd.OutOrStdout())
	if *s.output == cli.JSON {
		o.Log = text.NewPrinter(cmd.ErrOrStderr())
	}
	ctx, stop := outliveTerminal(cmd.Context())
	defer stop()
	o.Confirm = func(ctx context.Context) error { return s.confirm(ctx, cmd) }
	quiet := context.AfterFunc(ctx, func() { cmd.PrintErrln("Tidying up. To quit at once, interrupt again.") })
	defer quiet()
	swapped, err := client.Swap(ctx, o)
	if err != nil {
		return err
	}
	err = s.output.Print(cmd, swapped, func(p *text.Printer) { p.SwapEnd(swapped) })
	return cmp.Or(cli.ExitIf(swapped.Failure != "", cli.ExitBadAnswer), err)
}

// outliveTerminal lets a swap put its batch back when nobody reads its output any more. A hang-up, as
// of ssh, counts as an interrupt. A closed pipe, which Ctrl-C makes of "| tee", only fails the writes.
func outliveTerminal(ctx context.Context) (_ context.Context, stop func()) {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	if signal.Ignored(syscall.SIGHUP) { // by nohup
		return ctx, func() {}
	}
	return signal.NotifyContext(ctx, syscall.SIGHUP)
}

func (s *swapCommand) confirm(ctx context.Context, cmd *cobra.Command) error {
	if s.yes {
		return nil
	}
	cmd.PrintErr("Go on? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // No line is no consent.
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		if slices.Contains([]string{"y", "yes"}, answer) {
			return nil
		}
	case <-ctx.Done():
	}
	return cli.ExitError{Code: cli.ExitBadAnswer, Err: errors.New("nothing was changed; answer y, or give --yes")}
}
