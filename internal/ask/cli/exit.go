// Package cli holds what sluice and its kubectl plugin share as commands: exit
// statuses, the -o flag and the version.
package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/text"
)

// The exit statuses of the commands that ask something.
const (
	ExitBadAnswer   = 1
	ExitBadInput    = 2
	ExitUnreachable = 3
	ExitNotAService = 4
)

// ExitError ends the program with a status other than the usual 1, or without a
// message: Err is nil when the command's output has said everything.
type ExitError struct {
	Code int
	Err  error
}

func (e ExitError) Error() string {
	if e.Err == nil {
		return fmt.Sprint("exit status ", e.Code)
	}
	return e.Err.Error()
}

func (e ExitError) Unwrap() error { return e.Err }

// ExitIf returns an exit status without a message, or nil.
func ExitIf(condition bool, code int) error {
	if condition {
		return ExitError{Code: code}
	}
	return nil
}

// Positive checks the value of a flag.
func Positive[T int | time.Duration](flag string, value T) error {
	if value <= 0 {
		return fmt.Errorf("--%s is %v: it must be positive", flag, value)
	}
	return nil
}

// Execute runs a command line, prints its error and returns the exit status.
func Execute(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	exit, ok := errors.AsType[ExitError](err)
	if !ok {
		exit = ExitError{Code: 1, Err: err}
	}
	if exit.Err != nil {
		fmt.Fprintln(root.ErrOrStderr(), "Error:", err)
	}
	return exit.Code
}

// WithExitCodes gives the errors of cmd's flags, arguments and work their exit
// status: the one that statusOf returns, unless the error has its own.
func WithExitCodes(cmd *cobra.Command, statusOf func(error) int) *cobra.Command {
	classify := func(err error) error {
		if _, classified := errors.AsType[ExitError](err); classified || err == nil {
			return err
		}
		// The message may quote a file or an API object.
		return ExitError{statusOf(err), errors.New(text.EscapeLines(err.Error()))}
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return classify(fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath()))
	})
	args, run := cmd.Args, cmd.RunE
	cmd.Args = func(cmd *cobra.Command, given []string) error { return classify(args(cmd, given)) }
	cmd.RunE = func(cmd *cobra.Command, given []string) error { return classify(run(cmd, given)) }
	return cmd
}
