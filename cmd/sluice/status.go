package main

import (
	"cmp"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/text"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the state of the daemon on this node",
		Long: `Show the state of the daemon on this node: what it serves, its last write,
what is pending, and whatever is in its way. Run it as root where the daemon runs.

Exit status:
  0  healthy, and the rules are written
  1  unhealthy, or still starting
  2  bad command line
  3  no daemon answers`,
		Example: `  kubectl -n kube-system exec POD -- sluice status
  sluice status -o json | jq .ejected`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	output, client := cli.AddOutputFlag(cmd), addSocketFlag(cmd)
	all := cmd.Flags().BoolP("all", "a", false, "Show every entry of long lists")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := client.Status(cmd.Context())
		if err != nil {
			return err
		}
		return cmp.Or(output.Print(cmd, status, func(p *text.Printer) { p.Status(status, *all) }),
			cli.ExitIf(!status.Healthy || !status.Synced, cli.ExitBadAnswer))
	}
	return withExitCodes(cmd)
}

// addSocketFlag returns a client for the socket that --admin-socket names.
func addSocketFlag(cmd *cobra.Command) *admin.Client {
	client := &admin.Client{}
	socket := cmp.Or(strings.TrimSpace(os.Getenv("SLUICE_ADMIN_SOCKET")), admin.DefaultSocket)
	cmd.Flags().StringVar(&client.Socket, "admin-socket", socket, "The daemon's socket [$SLUICE_ADMIN_SOCKET]")
	return client
}
