package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
)

const waitHelp = `Wait until every node has a Service's present state in its kernel: the Service
and its EndpointSlices as the API server has them now, or anything later.
Otherwise name the nodes that lag, and why.

kube-proxy does not tell what it has written. Its nodes are listed as unknown
and not waited for; --sluice-only accepts that. Windows, Fargate and virtual
nodes cannot run Sluice, and are skipped.

Exit status:
  0  every node has it
  1  a node lagged until the timeout
  2  bad command line
  3  none lags, but one cannot tell; or the API server does not answer, or refuses
  4  no such Service, or one that gets no rules`

type waitCommand struct {
	*cluster
	wait      fleet.WaitOptions
	output    *cli.Format
	condition string
	all       bool
}

func newWaitCommand(c *cluster) *cobra.Command {
	w := &waitCommand{cluster: c}
	cmd := &cobra.Command{
		Use:   "wait svc/NAME",
		Short: "Wait until a Service's state is in every node's kernel",
		Long:  waitHelp,
		Example: `  kubectl rollout status deploy/web && kubectl sluice wait svc/web
  kubectl delete svc/old && kubectl sluice wait svc/old --for=delete
  kubectl sluice wait svc/web -n shop --timeout=2m --ready-only -o json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one Service, as svc/NAME")
			}
			return nil
		},
		RunE: w.run,
	}
	w.output = cli.AddOutputFlag(cmd)
	c.addFleetFlags(cmd)
	flags := cmd.Flags()
	flags.DurationVar(&w.wait.Timeout, "timeout", time.Minute, "How long to wait in all")
	flags.StringVar(&w.condition, "for", "present",
		"What to wait for: present, or delete for the Service's rules to be gone")
	flags.BoolVar(&w.wait.SkipUnknown, "sluice-only", false,
		"Leave out the nodes whose proxy cannot tell, such as kube-proxy")
	flags.BoolVar(&w.wait.SkipNotReady, "ready-only", false, "Leave out the nodes that are not Ready")
	flags.BoolVarP(&w.all, "all", "a", false, "Name every node that did not confirm")
	return cmd
}

func (w *waitCommand) run(cmd *cobra.Command, args []string) error {
	name, _ := cutKind(args[0], "svc", "service", "services")
	switch {
	case len(validation.IsDNS1123Label(name)) > 0:
		return fmt.Errorf("%q is no Service: write svc/NAME, and give its namespace with -n", args[0])
	case w.condition != "present" && w.condition != "delete":
		return fmt.Errorf("--for must be present or delete, not %q", w.condition)
	case w.wait.Timeout <= 0:
		return cli.Positive("timeout", w.wait.Timeout)
	}
	w.wait.Service.Name, w.wait.Deleted = name, w.condition == "delete"
	rollout, err := withProgress(w.cluster, cmd.ErrOrStderr(), "it",
		func(client *fleet.Client) (r result.Rollout, err error) {
			w.wait.Service.Namespace, err = w.namespace()
			if err != nil {
				return r, err
			}
			return client.Wait(cmd.Context(), w.wait)
		})
	if err != nil {
		return err
	}
	return cmp.Or(w.output.Print(cmd, rollout, func(p *text.Printer) { p.Rollout(rollout, w.all) }),
		cli.ExitIf(len(rollout.Lagging) > 0, cli.ExitBadAnswer),
		cli.ExitIf(len(rollout.Unknown) > 0 || rollout.Confirmed == 0, cli.ExitUnreachable))
}

// cutKind returns NAME for kubectl's KIND/NAME, and any other text as it is.
func cutKind(text string, kinds ...string) (name string, found bool) {
	for _, kind := range kinds {
		name, found = strings.CutPrefix(text, kind+"/")
		if found {
			break
		}
	}
	return name, found
}
