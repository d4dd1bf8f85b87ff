package main

import (
	"bufio"
	"errors"
	"fmt"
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

// exec runs sluice in a pod. It leaves streams, terminals and their protocols to
// the kubectl that every user of a plugin has.
func (c *cluster) exec(cmd *cobra.Command, pod fleet.Pod, args []string) error {
	line := append(c.kubectlFlags(), "exec", "--namespace="+pod.Namespace, pod.Name, "--container="+pod.Container)
	interactive := text.IsTerminal(cmd.OutOrStdout()) && text.IsTerminal(os.Stdin)
	if interactive {
		line = append(line, "--stdin", "--tty")
	}
	kubectl := exec.CommandContext(cmd.Context(), "kubectl", append(append(line, "--", "sluice"), args...)...)
	kubectl.Cancel = func() error { return kubectl.Process.Signal(os.Interrupt) } // It must restore the terminal.
	kubectl.Stdout = cmd.OutOrStdout()
	if interactive {
		kubectl.Stdin = os.Stdin
	}
	stderr, err := kubectl.StderrPipe()
	if err == nil {
		err = kubectl.Start()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", fleet.ErrCluster, err)
	}

	ran := false
	for lines := bufio.NewReader(stderr); err == nil; {
		var message string
		message, err = lines.ReadString('\n')
		if strings.HasPrefix(message, ranNotice) {
			ran = true
		} else {
			fmt.Fprint(cmd.ErrOrStderr(), message)
		}
	}
	err = kubectl.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && ran && exit.ExitCode() < exitCannotRun {
		return cli.ExitError{Code: exit.ExitCode()}
	} else if err != nil {
		return fmt.Errorf("%w to run sluice in pod %s: %w", fleet.ErrCluster, pod, err)
	}
	return nil
}

// exitCannotRun and above come from a container runtime or a signal, not from sluice.
const exitCannotRun = 126
