package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/report"
)

const explainHelp = `Tell what this node does with a new connection, and why: the verdict, each
endpoint's share, the endpoints left out, and the rules on the path.

TARGET is one of:
  namespace/name[:port]     a Service, or one of its ports
  name[:port]               the same in the namespace of -n, or else in default
  name.namespace[:port]     the same by its DNS name, with or without .svc...
  address:port[/protocol]   10.96.0.10:53/udp, [fd00::a]:80
  port[/protocol]           a NodePort
  a chain's name            KUBE-SVC-NPX46M4PTMTKRN6Y

It asks the running daemon, as root. With -f it works from manifests instead,
and takes the daemon's flags that shape rules.

The rules cannot tell a wrong targetPort, or a Ready pod that does not listen.
--probe dials each TCP endpoint from this node: answered, refused or silent.
For the client's own connections, use "sluice trace".

Exit status:
  0  forwarded, on every frontend
  1  rejected or dropped, on at least one; or an endpoint fails --probe
  2  bad command line, or a broken manifest
  3  no daemon answers, or it does not know the Services yet
  4  not a Service`

type explainCommand struct {
	output *cli.Format
	client *admin.Client
	input  *manifestInput

	from, namespace      string
	all, counters, probe bool
	probeTimeout         time.Duration
}

func newExplainCommand() *cobra.Command {
	c := &explainCommand{}
	cmd := &cobra.Command{
		Use:   "explain TARGET",
		Short: "Tell where a connection goes, and why",
		Long:  explainHelp,
		Example: `  sluice explain kube-system/kube-dns
  sluice explain -n shop web:http --probe
  sluice explain 10.96.0.10:53/udp --from 10.244.1.7
  sluice explain 30080 --from 203.0.113.9 -o json
  kubectl get svc,endpointslices,nodes -A -o yaml | sluice explain default/web -f - --hostname-override=worker-1`,
		Args:              oneTarget("namespace/name, address:port[/protocol], a NodePort or a chain"),
		ValidArgsFunction: completeService,
		RunE:              c.run,
	}
	c.output, c.client, c.input = cli.AddOutputFlag(cmd), addSocketFlag(cmd), addManifestFlags(cmd)
	cmd.Flags().StringVar(&c.from, "from", "", "The client's IP address; without it, a typical client is assumed")
	cmd.Flags().BoolVarP(&c.all, "all", "a", false, "Show every endpoint and every rule")
	cmd.Flags().BoolVar(&c.counters, "counters", true, "Read the rules' packet counters from the kernel")
	cmd.Flags().StringVarP(&c.namespace, "namespace", "n", "",
		"The namespace of a Service that TARGET names without one")
	cmd.Flags().BoolVar(&c.probe, "probe", false, "Dial each TCP endpoint now, and exit with 1 if any fails")
	cmd.Flags().DurationVar(&c.probeTimeout, "probe-timeout", 2*time.Second,
		"How long --probe waits before it calls an endpoint silent")
	cli.CompleteWith(cmd, "from")
	return withExitCodes(cmd)
}

func (c *explainCommand) run(cmd *cobra.Command, args []string) error {
	if err := cmp.Or(checkNamespace(c.namespace), cli.Positive("probe-timeout", c.probeTimeout)); err != nil {
		return err
	}
	query := report.Query{Target: inNamespace(args[0], c.namespace)}
	if c.from != "" {
		var ok bool
		query.From, ok = model.ParseAddr(c.from)
		if !ok {
			return fmt.Errorf("--from must be an IP address, not %q", c.from)
		}
	}
	explanation, err := c.ask(cmd, query)
	if err != nil {
		return err
	}
	answered := !c.probe || explain.Probe(cmd.Context(), &explanation, c.probeTimeout)
	anyBut := func(verdict report.Verdict) bool {
		return slices.ContainsFunc(explanation.Frontends, func(f report.Frontend) bool { return f.Verdict != verdict })
	}
	return cmp.Or(c.output.Print(cmd, explanation, func(p *text.Printer) { p.Explanation(explanation, c.all) }),
		cli.ExitIf(!anyBut(report.NotAService), cli.ExitNotAService),
		cli.ExitIf(!answered || anyBut(report.Forwarded), cli.ExitBadAnswer))
}

func (c *explainCommand) ask(cmd *cobra.Command, query report.Query) (report.Explanation, error) {
	if len(c.input.paths) > 0 {
		settings, manifests, err := c.input.load(cmd)
		if err != nil {
			return report.Explanation{}, err
		}
		explanation, err := proxier.ExplainOffline(settings, (*proxier.Update)(manifests.Update), query)
		if err == nil && manifests.NodeName == "" && dependsOnNode(explanation, settings, manifests.Update) {
			warnOfAssumedNode(cmd, settings, manifests)
		}
		return explanation, err
	}
	if err := c.input.unusedRuleFlag(); err != nil {
		return report.Explanation{}, err
	}
	explanation, err := c.client.Explain(cmd.Context(), query)
	if err == nil && c.counters && (*c.output == cli.JSON || text.ShowsRules(explanation, c.all)) {
		addCounters(cmd.Context(), &explanation)
	}
	return explanation, err
}
