package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/ask/trace"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

const traceHelp = `Follow a client's own next connections through this node, and tell how far
each got:

  untracked   a rule kept conntrack, and so the Service rules, away from it
  dropped     on this node, by this table, chain and rule
  unanswered  it was sent to this endpoint, and nothing came back
  refused     by the endpoint, or by this rule
  stalled     after the handshake, as when large packets are lost
  answered

TARGET is as for explain. An address and port need not be a Service's, so a
connection can be followed on its endpoint's node too. Trace sends nothing:
have the client connect meanwhile. It changes no verdict, and leaves nothing
behind. Run it as root where the daemon runs.

Exit status:
  0  all were answered
  1  some were not, or none arrived
  2  bad command line
  3  no daemon answers, or the kernel cannot be read
  4  not a Service`

// maxTraced bounds --count, and so the command's memory.
const maxTraced = 10_000

type traceCommand struct {
	trace.Options
	output          *cli.Format
	client          *admin.Client
	from, namespace string
}

func newTraceCommand() *cobra.Command {
	c := &traceCommand{}
	cmd := &cobra.Command{
		Use:   "trace TARGET --from CLIENT",
		Short: "Follow a client's connections, and tell where they end",
		Long:  traceHelp,
		Example: `  sluice trace 10.96.0.80:80 --from 10.244.1.7
  sluice trace -n shop web --from 10.244.1.7 --duration 1m --count 1
  sluice trace 30080 --from 203.0.113.9 -o json`,
		Args:              oneTarget("address:port[/protocol], namespace/name or a NodePort"),
		ValidArgsFunction: completeService,
		RunE:              c.run,
	}
	c.output, c.client = cli.AddOutputFlag(cmd), addSocketFlag(cmd)
	flags := cmd.Flags()
	flags.StringVar(&c.from, "from", "", "The client's IP address, as this node sees it")
	flags.StringVarP(&c.namespace, "namespace", "n", "", "The namespace of a Service that TARGET names without one")
	flags.DurationVar(&c.Duration, "duration", 10*time.Second, "How long to wait for connections")
	flags.IntVar(&c.Count, "count", 100, "Stop after this many connections")
	flags.DurationVar(&c.Grace, "grace", 2*time.Second, "How long the last connections then get for an answer")
	cli.CompleteWith(cmd, "from")
	return withExitCodes(cmd)
}

func (c *traceCommand) run(cmd *cobra.Command, args []string) error {
	var ok bool
	c.Client, ok = model.ParseAddr(c.from)
	switch {
	case !ok:
		return fmt.Errorf("--from must be the client's IP address, not %q", c.from)
	case c.Count > maxTraced:
		return fmt.Errorf("--count is %d: it must be at most %d", c.Count, maxTraced)
	}
	err := cmp.Or(checkNamespace(c.namespace), cli.Positive("duration", c.Duration), cli.Positive("count", c.Count),
		cli.Positive("grace", c.Grace))
	if err != nil {
		return err
	}
	e, err := c.client.Explain(cmd.Context(), report.Query{Target: inNamespace(args[0], c.namespace), From: c.Client})
	if err != nil {
		return err
	}
	c.Frontends = e.Frontends
	unknown := func(f report.Frontend) bool { return f.Kind == "" && (!f.Address.IsValid() || f.Port == 0) }
	if i := slices.IndexFunc(e.Frontends, unknown); i >= 0 {
		return notAService(e, e.Frontends[i])
	}
	t, err := c.follow(cmd, e.Target)
	if errors.Is(err, trace.ErrNothingToFollow) {
		return err
	} else if err != nil {
		return kernelError(err)
	}
	t.Target = e.Target
	return cmp.Or(c.output.Print(cmd, t, func(p *text.Printer) { p.Trace(t) }),
		cli.ExitIf(t.Verdict != result.Answered, cli.ExitBadAnswer))
}

func (c *traceCommand) follow(cmd *cobra.Command, target string) (result.Trace, error) {
	interrupted, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	session, err := trace.Start(cmd.Context(), c.Options)
	if err != nil {
		return result.Trace{}, err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "Waiting up to %v for connections from %s to %s...\n", c.Duration, c.Client,
		text.Escape(target))
	return session.Finish(cmd.Context(), interrupted)
}

func notAService(e report.Explanation, f report.Frontend) error {
	message := fmt.Sprintf("%s: %s", e.Target, f.Reason)
	if len(e.Suggestions) > 0 {
		message += "; did you mean " + strings.Join(e.Suggestions, " or ") + "?"
	}
	return cli.ExitError{Code: cli.ExitNotAService, Err: errors.New(text.Escape(message))}
}

// kernelError gives its exit status to a failure to read the kernel.
func kernelError(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		err = fmt.Errorf("%w; run this as root", err)
	}
	return cli.ExitError{Code: cli.ExitUnreachable, Err: err}
}
