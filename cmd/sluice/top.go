package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/ask/top"
	"github.com/sluice/sluice/pkg/report"
)

const topHelp = `Rank Services, or one Service's endpoints, by the connections that pass
through this node:

  NEW/S       connections a second that were sent to an endpoint
  OPEN        flows that have had a reply, and are not closed
  UNANSWERED  flows that have had no reply for half a second or more
  REFUSED     connections that an endpoint refused, or the node for want of
              one, since the command started
  DROPPED     TCP connections that arrived, and that the node neither sent on
              nor refused, since then; "sluice trace" names the rule

On a terminal it is live until Ctrl-C. Otherwise it prints one sample, which an
interrupt cuts short. Run it as root where the daemon runs.

Exit status:
  0  printed
  2  bad command line
  3  no daemon answers, or the kernel cannot be read
  4  not a Service`

type topCommand struct {
	top.Options
	output *cli.Format
	client *admin.Client
	limit  int
	once   bool
	// defaultNamespace is that of the plugin's context. Unlike -n, it narrows nothing.
	defaultNamespace string
}

func newTopCommand() *cobra.Command {
	c := &topCommand{}
	cmd := &cobra.Command{
		Use:   "top [SERVICE]",
		Short: "Rank Services or endpoints by their connections",
		Long:  topHelp,
		Example: `  sluice top
  sluice top --sort refused -n shop
  sluice top kube-system/kube-dns
  sluice top --interval 10s -o json | jq '.services[] | select(.unanswered > 0)'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeService,
		RunE:              c.run,
	}
	c.output, c.client = cli.AddOutputFlag(cmd), addSocketFlag(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&c.Namespace, "namespace", "n", "",
		"Rank only this namespace's Services, or look for SERVICE there")
	flags.StringVar(&c.defaultNamespace, "default-namespace", "", "Where to look for SERVICE if -n is not given")
	flags.StringVar(&c.Sort, "sort", result.Orders[0], "The column to rank by: "+strings.Join(result.Orders, ", "))
	flags.DurationVar(&c.Interval, "interval", 3*time.Second, "The length of a sample")
	flags.IntVar(&c.limit, "limit", 20, "The most rows of text; 0 shows all")
	flags.BoolVar(&c.once, "once", false, "Print one sample, even on a terminal")
	cli.CompleteWith(cmd, "sort", result.Orders...)
	return withExitCodes(cmd)
}

func (c *topCommand) run(cmd *cobra.Command, args []string) error {
	switch {
	case !slices.Contains(result.Orders, c.Sort):
		return fmt.Errorf("--sort is %q: it must be one of %s", c.Sort, strings.Join(result.Orders, ", "))
	case c.limit < 0:
		return fmt.Errorf("--limit is %d: it must not be negative", c.limit)
	}
	if err := cmp.Or(cli.Positive("interval", c.Interval), checkNamespace(c.Namespace)); err != nil {
		return err
	}
	if len(args) == 1 {
		if err := c.findService(cmd.Context(), args[0]); err != nil {
			return err
		}
	}
	yieldCPU()
	c.Owners = c.client.Owners
	if err := c.sample(cmd); err != nil {
		return kernelError(err)
	}
	return nil
}

// findService takes whatever explain takes, so long as it names one Service.
func (c *topCommand) findService(ctx context.Context, target string) error {
	query := report.Query{Target: inNamespace(target, cmp.Or(c.Namespace, c.defaultNamespace))}
	explanation, err := c.client.Explain(ctx, query)
	if err != nil {
		return err
	}
	for _, f := range explanation.Frontends {
		if f.Kind == "" {
			return notAService(explanation, f)
		}
		if c.Service != "" && c.Service != f.Service {
			return fmt.Errorf("%s belongs to both %s and %s: name one", target, c.Service, f.Service)
		}
		c.Service = f.Service
		for _, e := range f.Endpoints {
			c.Endpoints = append(c.Endpoints, e.Address)
		}
	}
	return nil
}

func (c *topCommand) sample(cmd *cobra.Command) error {
	interrupted, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	session, err := top.Start(cmd.Context(), c.Options)
	if err != nil {
		return err
	}
	defer session.Close()
	screen, _ := cmd.OutOrStdout().(*os.File)
	live := text.IsTerminal(cmd.OutOrStdout()) && *c.output == cli.Text && !c.once
	if live {
		fmt.Fprintf(screen, "Counting for %v...\n", c.Interval)
	}
	for {
		sample, err := session.Next(cmd.Context(), interrupted.Done())
		if err != nil {
			return err
		}
		if status, err := c.client.Status(cmd.Context()); err == nil { // The counts hold without it.
			sample.Notes = append(sample.Notes, report.EjectionNotes(status.Ejected, c.shows)...)
		}
		limit := c.limit
		if live {
			limit = c.clear(cmd, screen, len(sample.Notes))
		}
		err = c.output.Print(cmd, sample, func(p *text.Printer) { p.Top(sample, limit) })
		if err != nil || !live || interrupted.Err() != nil {
			return err
		}
	}
}

func (c *topCommand) shows(service string) bool {
	if c.Service != "" {
		return service == c.Service
	}
	return c.Namespace == "" || strings.HasPrefix(service, c.Namespace+"/")
}

// clear empties the screen, and returns how many rows to show.
func (c *topCommand) clear(cmd *cobra.Command, screen *os.File, notes int) int {
	const otherLines = 5
	fmt.Fprint(screen, "\x1b[H\x1b[2J")
	if _, height, err := term.GetSize(int(screen.Fd())); err == nil && height > 0 && !cmd.Flags().Changed("limit") {
		return max(1, height-otherLines-2*notes)
	}
	return c.limit
}

// yieldCPU lets the daemon and the node's workload go first. Linux keeps a
// priority for each thread, and new threads inherit it.
func yieldCPU() {
	const niceness = 10
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = syscall.Setpriority(syscall.PRIO_PROCESS, id, niceness) // It works as well without.
		}
	}
}
