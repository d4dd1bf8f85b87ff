package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/text"
)

// The exit statuses of status, explain and render.
const (
	exitBadAnswer   = 1
	exitBadInput    = 2
	exitUnreachable = 3
	exitNotAService = 4
)

// withExitCodes gives the errors of cmd's flags, arguments and work their exit status.
func withExitCodes(cmd *cobra.Command) *cobra.Command {
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return classify(fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath()))
	})
	args, run := cmd.Args, cmd.RunE
	cmd.Args = func(cmd *cobra.Command, given []string) error { return classify(args(cmd, given)) }
	cmd.RunE = func(cmd *cobra.Command, given []string) error { return classify(run(cmd, given)) }
	return cmd
}

func classify(err error) error {
	if _, classified := errors.AsType[exitError](err); classified || err == nil {
		return err
	}
	code := exitBadInput
	if errors.Is(err, admin.ErrUnreachable) || errors.Is(err, admin.ErrNotReady) {
		code = exitUnreachable
	}
	// The message may quote a file or an API object.
	return exitError{code, errors.New(text.EscapeLines(err.Error()))}
}
