package main

import (
	"cmp"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/doctor"
	"github.com/sluice/sluice/pkg/iptrestore"
)

func newDoctorCommand() *cobra.Command {
	var overrides doctor.Overrides
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "doctor [CHECK...]",
		Short: "Check this node and its cluster for faults that break Services",
		Long: `Check this node and its cluster for faults that break Services, and say for each
what follows from it and how to fix it. Nothing is changed.

The credentials, node name and settings are those of the Sluice or kube-proxy
that runs on this node, and flags override them. Without a proxy the credentials
come from --kubeconfig, KUBECONFIG, ~/.kube/config or the pod's service account.

Exit status:
  0  every check passed or only warned
  1  a check failed
  2  bad command line
  3  none failed, but one could not check`,
		Example: `  # In the proxy's pod
  kubectl -n kube-system exec POD -- sluice doctor

  # On a node, before installing
  sudo sluice doctor --kubeconfig /etc/kubernetes/admin.conf

  # Two checks, for a script
  sluice doctor conntrack-fill xtables-lock -o json`,
		Args:      cobra.ArbitraryArgs,
		ValidArgs: doctor.Names(),
	}
	flags := cmd.Flags()
	flags.StringVar(&overrides.Kubeconfig, "kubeconfig", "", "A kubeconfig file, in place of the proxy's credentials")
	flags.StringVar(&overrides.NodeName, "hostname-override", "",
		"The name of this machine's Node, in place of the proxy's or the host name")
	flags.StringVar((*string)(&overrides.Backend), "iptables-backend", "",
		"The backend to judge by, in place of the proxy's: nft, legacy or auto")
	flags.DurationVar(&timeout, "timeout", 15*time.Second, "How long to wait for each answer of the API server")
	cli.CompleteWith(cmd, "iptables-backend", string(iptrestore.NFT), string(iptrestore.Legacy), "auto")
	output := cli.AddOutputFlag(cmd)

	cmd.RunE = func(cmd *cobra.Command, checks []string) error {
		if err := cli.Positive("timeout", timeout); err != nil {
			return err
		}
		report, err := doctor.Run(cmd.Context(), overrides, timeout, checks...)
		if err != nil {
			return err
		}
		return cmp.Or(output.Print(cmd, report, report.Print),
			cli.ExitIf(report.Count(doctor.Fail) > 0, cli.ExitBadAnswer),
			cli.ExitIf(report.Count(doctor.CouldNotCheck) > 0, cli.ExitUnreachable))
	}
	return withExitCodes(cmd)
}
