package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/text"
)

// ranNotice begins the line by which kubectl tells that a command ran and
// failed. Its own failures have the same exit status 1, and no such line.
const ranNotice = "command terminated with exit code "

// notFound is how container runtimes say that an image lacks a program.
const notFound = "executable file not found"

// exec runs sluice in a pod, on the command's own streams.
func (c *cluster) exec(cmd *cobra.Command, pod fleet.Pod, args []string) error {
	var stdin io.Reader
	if text.IsTerminal(cmd.OutOrStdout()) && text.IsTerminal(os.Stdin) {
		stdin = os.Stdin
	}
	return c.kubectlExec(cmd.Context(), pod, args, stdin, cmd.OutOrStdout(), cmd.ErrOrStderr())
}

// capture is the plugin's fleet.Exec.
func (c *cluster) capture(ctx context.Context, pod fleet.Pod, input string, args ...string) (fleet.Output, error) {
	var stdin io.Reader
	if input != "" {
		stdin = strings.NewReader(input)
	}
	var stdout, stderr strings.Builder
	err := c.kubectlExec(ctx, pod, args, stdin, &stdout, &stderr)
	output := fleet.Output{Stdout: stdout.String(), Stderr: stderr.String()}
	if exit, ran := errors.AsType[cli.ExitError](err); ran {
		output.Code, err = exit.Code, nil
	} else if err != nil && output.Stderr != "" && !errors.Is(err, fleet.ErrUpstream) {
		err = fmt.Errorf("%w: %s", err, strings.TrimSpace(output.Stderr))
	}
	return output, err
}

// kubectlExec leaves streams, terminals and their protocols to the kubectl that
// every user of a plugin has.
func (c *cluster) kubectlExec(
	ctx context.Context, pod fleet.Pod, args []string, stdin io.Reader, stdout, messages io.Writer,
) error {
	line := append(c.kubectlFlags(), "exec", "--namespace="+pod.Namespace, pod.Name, "--container="+pod.Container)
	if stdin != nil {
		line = append(line, "--stdin")
	}
	if stdin != nil && text.IsTerminal(stdout) {
		line = append(line, "--tty")
	}
	kubectl := exec.CommandContext(ctx, "kubectl", append(append(line, "--", "sluice"), args...)...)
	kubectl.Cancel = func() error { return kubectl.Process.Signal(os.Interrupt) } // It must restore the terminal.
	kubectl.Stdin, kubectl.Stdout = stdin, stdout
	stderr, err := kubectl.StderrPipe()
	if err == nil {
		err = kubectl.Start()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", fleet.ErrCluster, err)
	}

	var ran, missing bool
	for lines := bufio.NewReader(stderr); err == nil; {
		var message string
		message, err = lines.ReadString('\n')
		switch {
		case strings.HasPrefix(message, ranNotice):
			ran = true
		case strings.Contains(message, notFound) && strings.Contains(message, `"sluice"`):
			missing = true
		default:
			fmt.Fprint(messages, message)
		}
	}
	err = kubectl.Wait()
	if missing {
		return fmt.Errorf("pod %s has no sluice: it %w, or another program", pod, fleet.ErrUpstream)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && ran && exit.ExitCode() < exitCannotRun {
		return cli.ExitError{Code: exit.ExitCode()}
	} else if err != nil {
		return fmt.Errorf("%w to run sluice in pod %s: %w", fleet.ErrCluster, pod, err)
	}
	return nil
}

// exitCannotRun and above come from a container runtime or a signal, not from sluice.
const exitCannotRun = 126
