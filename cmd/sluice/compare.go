package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/compare"
	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/ask/text"
)

const compareHelp = `Tell whether Sluice would treat this cluster's Services as the kube-proxy on
this node does. It reads kube-proxy's rules from the kernel, in any mode, and
compares them with Sluice's plan, frontend by frontend. Nothing is changed.

The settings and credentials are kube-proxy's own. A frontend that differs is
checked again for --settle, so that a change under way is no alarm.

The report also lists the deliberate differences that apply on this node, with
the Services, settings or other programs' rules that they touch. A major one may
cut off connections or admit new ones; a minor one changes which endpoint is
chosen, or how a connection fails. While either applies, it does not say "agree".

Exit status:
  0  all frontends agree, but for minor deliberate differences
  1  some differ, a major deliberate difference applies, or Sluice would refuse
     kube-proxy's settings
  2  bad command line
  3  no kube-proxy runs here, or its rules or the API server cannot be read`

type compareCommand struct {
	compare.Options
	output     *cli.Format
	kubeconfig string
	all        bool
}

func newCompareCommand() *cobra.Command {
	c := &compareCommand{}
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Compare a running kube-proxy's rules with what Sluice would do",
		Long:  compareHelp,
		Example: `  sudo sluice compare
  sudo sluice compare --settle 1m -o json | jq .differences
  kubectl debug node/NODE -it --profile=sysadmin --image=IMAGE -- sluice compare`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              c.run,
	}
	c.output = cli.AddOutputFlag(cmd)
	flags := cmd.Flags()
	flags.StringVar(&c.kubeconfig, "kubeconfig", "", "A kubeconfig file, in place of kube-proxy's credentials")
	flags.StringVar(&c.NodeName, "hostname-override", "", "The name of this machine's Node, in place of kube-proxy's")
	flags.DurationVar(&c.Timeout, "timeout", time.Minute, "How long to wait for the API server's lists")
	flags.DurationVar(&c.Settle, "settle", 15*time.Second, "How long a difference must last; 0 looks only once")
	flags.BoolVarP(&c.all, "all", "a", false, "Show every difference, Service and endpoint")
	return withExitCodes(cmd)
}

func (c *compareCommand) run(cmd *cobra.Command, _ []string) (err error) {
	switch {
	case c.Timeout <= 0:
		return cli.Positive("timeout", c.Timeout)
	case c.Settle < 0:
		return fmt.Errorf("--settle is %v: it must not be negative", c.Settle)
	case c.kubeconfig != "":
		c.Credentials, err = running.OwnCredentials(c.kubeconfig)
		if err != nil {
			return err
		}
	}
	yieldCPU()
	c.Progress = func(line string) { cmd.PrintErrln(line) }
	report, err := compare.Run(cmd.Context(), c.Options)
	switch {
	case errors.Is(err, compare.ErrRefused):
		return cli.ExitError{Code: cli.ExitBadAnswer, Err: err}
	case err != nil:
		return cli.ExitError{Code: cli.ExitUnreachable, Err: err}
	}
	return cmp.Or(c.output.Print(cmd, report, func(p *text.Printer) { report.Print(p, c.all) }),
		cli.ExitIf(report.Differs(), cli.ExitBadAnswer))
}
