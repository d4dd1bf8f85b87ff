// Command kubectl-sluice is the kubectl plugin that shows Sluice across a
// cluster's nodes. On PATH, it runs as "kubectl sluice".
package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as in kubectl

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
)

// version is set by the linker: -X main.version=v1.2.3.
var version string

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal does not wait for the tidying up.
	code := cli.Execute(ctx, newRootCommand())
	stop()
	os.Exit(code)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:         "kubectl-sluice",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl sluice"},
		Long: `Swap Sluice in, and see it across a cluster's nodes, with your own credentials.
It takes kubectl's connection flags, such as --context and --namespace.`,
		Example: `  kubectl sluice swap --image registry.example/sluice:v1
  kubectl sluice nodes
  kubectl sluice wait svc/web --timeout=1m
  kubectl sluice explain svc/web --from pod/client`,
		Version:           cli.Version(version),
		Args:              cobra.NoArgs,
		RunE:              func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	c := addClusterFlags(root.PersistentFlags())
	root.AddCommand(newSwapCommand(c), newNodesCommand(c), newWaitCommand(c))
	for _, r := range remoteCommands {
		root.AddCommand(r.command(c))
	}
	for _, cmd := range append(root.Commands(), root) {
		cli.WithExitCodes(cmd, statusOf)
	}
	return root
}

func statusOf(err error) int {
	_, stillThere := errors.AsType[fleet.StillThereError](err)
	refusal, refused := errors.AsType[fleet.RefusalError](err)
	switch {
	case refused:
		return cmp.Or(refusal.Code, cli.ExitUnreachable)
	case stillThere:
		return cli.ExitBadAnswer
	case errors.Is(err, fleet.ErrNotAService):
		return cli.ExitNotAService
	case errors.Is(err, fleet.ErrCluster), errors.Is(err, fleet.ErrUpstream), errors.Is(err, context.Canceled):
		return cli.ExitUnreachable
	}
	return cli.ExitBadInput
}
