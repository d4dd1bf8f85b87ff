package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/proxier"
)

// rendering is the output of render -o json.
type rendering struct {
	Family         ipfamily.Family `json:"family"`
	Node           string          `json:"node"`
	Services       int             `json:"services"`
	EndpointSlices int             `json:"endpointSlices"`
	Warnings       []string        `json:"warnings,omitempty"`
	Restore        string          `json:"restore"`
}

func newRenderCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "render -f FILE",
		Short: "Print the rules for manifests",
		Long: `Print the rules that a node would get for the Services and EndpointSlices in
manifests: as input for iptables-restore, or for nft -f on the nftables data
plane. It needs neither root nor a cluster, and changes nothing.

Exit status:
  0  printed, perhaps with warnings on standard error
  2  bad command line, or a broken manifest`,
		Example: `  kubectl get svc,endpointslices -A -o yaml | sluice render -f -
  sluice render -f dump.yaml --hostname-override=worker-1 --cluster-cidr=10.244.0.0/16
  sluice render -f manifests/ --ip-family=ipv6 --dataplane=nftables`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	output, input := cli.AddOutputFlag(cmd), addManifestFlags(cmd)
	familyName := cmd.Flags().String("ip-family", "ipv4", "The family whose rules to print: ipv4 or ipv6")
	cli.CompleteWith(cmd, "ip-family", "ipv4", "ipv6")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		family, err := parseFamily(*familyName)
		if err != nil {
			return err
		}
		if len(input.paths) == 0 {
			return errors.New("name the manifests with -f FILE, or -f - for standard input")
		}
		settings, manifests, err := input.load(cmd)
		if err != nil {
			return err
		}
		if manifests.NodeName == "" {
			warnOfAssumedNode(cmd, settings, manifests)
		}
		if *output == cli.Text {
			return proxier.Render(cmd.OutOrStdout(), settings, (*proxier.Update)(manifests.Update), family)
		}
		var restore strings.Builder
		if err := proxier.Render(&restore, settings, (*proxier.Update)(manifests.Update), family); err != nil {
			return err
		}
		return output.Print(cmd, rendering{
			family, settings.NodeName, manifests.Services, manifests.EndpointSlices, manifests.Warnings,
			restore.String(),
		}, nil)
	}
	return withExitCodes(cmd)
}

func parseFamily(name string) (ipfamily.Family, error) {
	switch strings.TrimPrefix(strings.ToLower(name), "ipv") {
	case "4":
		return ipfamily.IPv4, nil
	case "6":
		return ipfamily.IPv6, nil
	}
	return "", fmt.Errorf("--ip-family must be ipv4 or ipv6, not %q", name)
}
