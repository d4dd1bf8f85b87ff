package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
)

func newNodesCommand(c *cluster) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nodes",
		Short: "Show the proxy of every node, troubled ones first",
		Long: `Show each node's proxy, version, data plane and health, troubled nodes first.
BEHIND counts the Services and EndpointSlices whose last change is not in the
node's kernel, and gives the age of the oldest change that waits there.
Windows, Fargate and virtual nodes cannot run Sluice, and are listed as skipped.

Exit status:
  0  every node that is not skipped is healthy
  1  at least one is not, or all are skipped
  2  bad command line
  3  the API server does not answer, or refuses`,
		Example: `  kubectl sluice nodes
  kubectl sluice nodes -l topology.kubernetes.io/zone=a
  kubectl sluice nodes -o json | jq -r '.nodes[] | select(.health == "no proxy") | .name'`,
		Args: cobra.NoArgs,
	}
	output := cli.AddOutputFlag(cmd)
	c.addFleetFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		nodes, err := withProgress(c, cmd.ErrOrStderr(), "been asked",
			func(client *fleet.Client) (result.Fleet, error) {
				return client.Nodes(cmd.Context())
			})
		if err != nil {
			return err
		}
		return cmp.Or(output.Print(cmd, nodes, func(p *text.Printer) { p.Fleet(nodes) }),
			cli.ExitIf(nodes.Nodes[0].Health != result.NodeHealthy, cli.ExitBadAnswer)) // The first is the worst.
	}
	return cmd
}
