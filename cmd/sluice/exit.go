package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
)

// withExitCodes gives the errors of cmd's flags, arguments and work their exit status.
func withExitCodes(cmd *cobra.Command) *cobra.Command {
	return cli.WithExitCodes(cmd, func(err error) int {
		if errors.Is(err, admin.ErrUnreachable) || errors.Is(err, admin.ErrNotReady) {
			return cli.ExitUnreachable
		}
		return cli.ExitBadInput
	})
}
