package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	cliflag "k8s.io/component-base/cli/flag"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/config"
)

const rootDescription = `Sluice is a drop-in replacement for kube-proxy, in any of its modes. With no
command it runs the proxy, and takes kube-proxy's flags and configuration file.`

const rootExamples = `  # Run as kubeadm's DaemonSet does
  sluice --config=/var/lib/kube-proxy/config.conf --hostname-override=$NODE_NAME

  # Run with flags only
  sluice --kubeconfig=/etc/kubernetes/proxy.conf --cluster-cidr=10.244.0.0/16

  # Serve the Services in a folder of manifests, with no API server
  sluice --manifests=./services

  # Ask a running proxy what it does with a Service
  sluice explain kube-system/kube-dns

  # Remove all Service rules from this node
  sluice --cleanup`

// helpWidth is the column at which the flags' descriptions wrap.
const helpWidth = 120

func newRootCommand() *cobra.Command {
	options := config.NewOptions()
	version := versionFlag("false")
	root := &cobra.Command{
		Use:           "sluice",
		Long:          rootDescription,
		Example:       rootExamples,
		Args:          noArguments,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if version.print(cmd.OutOrStdout()) {
				return nil
			}
			return runDaemon(cmd, options, version.reported())
		},
		SuggestionsMinimumDistance: 2,
	}
	groups := options.Groups()
	actions := groups.FlagSet(groups.Order[0])
	actions.VarPF(&version, "version", "",
		"Print the version, then exit; with =raw, the commit and platform too.").NoOptDefVal = "true"
	actions.BoolP("help", "h", false, "Print this help, then exit.")
	options.AddFlags(root.Flags())
	for flag, values := range config.Choices() {
		cli.CompleteWith(root, flag, values...)
	}

	root.AddCommand(newStatusCommand(), newExplainCommand(), newTopCommand(), newTraceCommand(), newDoctorCommand(),
		newCompareCommand(), newRenderCommand(), newDialCommand())
	root.SetGlobalNormalizationFunc(cliflag.WordSepNormalizeFunc)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath())
	})
	plainUsage := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		if cmd != root {
			return plainUsage(cmd)
		}
		printRootUsage(root, groups)
		return nil
	})
	return root
}

// noArguments lets empty arguments pass, as kube-proxy does: templates leave them behind.
func noArguments(cmd *cobra.Command, args []string) error {
	for _, arg := range args {
		if arg == "" {
			continue
		}
		hint := "see 'sluice --help'"
		if arg == "true" || arg == "false" {
			hint = "write a boolean flag as --flag=" + arg
		} else if cmd.Flags().Lookup(arg) != nil {
			hint = "did you mean --" + arg + "?"
		} else if similar := cmd.SuggestionsFor(arg); len(similar) > 0 {
			hint = "did you mean " + strings.Join(similar, " or ") + "?"
		}
		return fmt.Errorf("%q is no command, and the proxy takes no arguments: %s", arg, hint)
	}
	return nil
}

// printRootUsage lists the flags by topic: there are too many for one list.
func printRootUsage(root *cobra.Command, groups cliflag.NamedFlagSets) {
	out := root.OutOrStderr()
	fmt.Fprintf(out, "Usage:\n  sluice [flags]\n  sluice COMMAND [flags]\n\nExamples:\n%s\n\nCommands:\n", root.Example)
	for _, cmd := range root.Commands() {
		if cmd.IsAvailableCommand() {
			fmt.Fprintf(out, "  %-12s%s\n", cmd.Name(), cmd.Short)
		}
	}
	for _, name := range groups.Order {
		fmt.Fprintf(out, "\n%s%s flags:\n%s", strings.ToUpper(name[:1]), name[1:],
			groups.FlagSets[name].FlagUsagesWrapped(helpWidth))
	}
}
