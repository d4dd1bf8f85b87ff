package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/effects/probe"
)

const (
	// dialParallelism stays well below the usual limit of 1,024 descriptors.
	dialParallelism = 256
	dialTimeout     = time.Second
)

// newDialCommand is for "kubectl sluice swap", which must try the Services under either proxy.
func newDialCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:    "dial",
		Short:  "Read ADDRESS:PORT lines, and print those that answer a TCP handshake",
		Hidden: true,
		Args:   cobra.NoArgs,
	}
	output := cli.AddOutputFlag(cmd)
	count := cmd.Flags().Int("count", 1, "How many handshakes in a row an address must answer")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		addresses := []netip.AddrPort{}
		lines := bufio.NewScanner(cmd.InOrStdin())
		for lines.Scan() {
			address, err := netip.ParseAddrPort(lines.Text())
			if err != nil {
				return fmt.Errorf("line %d: %w", len(addresses)+1, err)
			}
			addresses = append(addresses, address)
		}
		if err := cmp.Or(lines.Err(), cli.Positive("count", *count)); err != nil {
			return err
		}
		var dials errgroup.Group
		dials.SetLimit(dialParallelism)
		for i, address := range addresses {
			dials.Go(func() error {
				if !answers(cmd.Context(), address, *count) {
					addresses[i] = netip.AddrPort{}
				}
				return nil
			})
		}
		_ = dials.Wait() // None returns an error.
		addresses = slices.DeleteFunc(addresses, func(a netip.AddrPort) bool { return !a.IsValid() })
		return output.Print(cmd, addresses, func(p *text.Printer) {
			for _, address := range addresses {
				p.Line(text.Plain("%s", address))
			}
		})
	}
	return withExitCodes(cmd)
}

func answers(ctx context.Context, address netip.AddrPort, count int) bool {
	for range count {
		bounded, cancel := context.WithTimeout(ctx, dialTimeout)
		err := probe.Handshake(bounded, address)
		cancel()
		if err != nil {
			return false
		}
	}
	return true
}
