package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sluice/sluice/internal/ask/checkup"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
)

// layout has those of sluice's flags that say how to print. The plugin needs them
// where it asks the nodes for JSON, and prints by itself.
type layout struct {
	output cli.Format
	limit  int
	sort   string
}

func layoutOf(args []string) (layout, error) {
	l := layout{output: cli.Text}
	flags := pflag.NewFlagSet("layout", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.VarP(&l.output, "output", "o", "")
	flags.IntVar(&l.limit, "limit", 20, "")
	flags.StringVar(&l.sort, "sort", result.Orders[0], "")
	err := flags.Parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		err = fmt.Errorf("give --node to see the flags of that node's sluice: %w", err)
	} else if err == nil && !slices.Contains(result.Orders, l.sort) {
		err = fmt.Errorf("--sort is %q: it must be one of %v", l.sort, result.Orders)
	}
	return l, err
}

func (r *remoteRun) doctorOfAll(cmd *cobra.Command, args []string) error {
	l, err := layoutOf(args)
	if err != nil {
		return err
	}
	report, err := withProgress(r.cluster, cmd.ErrOrStderr(), "been checked",
		func(client *fleet.Client) (checkup.Report, error) { return client.Doctor(cmd.Context(), r.image, args) })
	if err != nil {
		return err
	}
	return cmp.Or(l.output.Print(cmd, report, report.Print),
		cli.ExitIf(report.Count(checkup.Fail) > 0, cli.ExitBadAnswer),
		cli.ExitIf(report.Count(checkup.CouldNotCheck) > 0, cli.ExitUnreachable))
}

func (r *remoteRun) topOfAll(cmd *cobra.Command, args []string) error {
	l, err := layoutOf(args)
	if err != nil {
		return err
	}
	var whole bool
	top, err := withProgress(r.cluster, cmd.ErrOrStderr(), "counted",
		func(client *fleet.Client) (top result.Top, err error) {
			top, whole, err = client.Top(cmd.Context(), args)
			return top, err
		})
	if err != nil {
		return err
	}
	top.Rank(l.sort)
	return cmp.Or(l.output.Print(cmd, top, func(p *text.Printer) { p.Top(top, l.limit) }),
		cli.ExitIf(!whole, cli.ExitUnreachable))
}
