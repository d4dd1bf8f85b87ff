package host

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// nftablesTable is where kube-proxy's nftables mode keeps its rules.
const nftablesTable = "kube-proxy"

// Leftovers returns the Service rules outside the backend in use. The kernel
// still obeys them, and they grow stale. It takes no lock and creates no table.
func Leftovers(ctx context.Context, inUse iptrestore.Backend) ([]report.Leftover, error) {
	var found []report.Leftover
	var failures []error
	look := func(backend iptrestore.Backend, family iptrestore.Family, table, prefix string, leftover report.Leftover) {
		names, err := chains(ctx, backend, family, table)
		if err != nil && !errors.Is(err, exec.ErrNotFound) {
			failures = append(failures, err)
		}
		if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, prefix) }) {
			found = append(found, leftover)
		}
	}
	for _, family := range Families {
		for _, backend := range Backends {
			if backend != inUse {
				look(backend, family, rules.NAT, rules.Services, report.Leftover{
					Where:  fmt.Sprintf("iptables-%s (%s)", backend, family),
					Remedy: fmt.Sprintf("run sluice --cleanup --iptables-backend=%s on this node, or reboot it", backend),
				})
			}
		}
		table := map[iptrestore.Family]string{iptrestore.IPv4: "ip ", iptrestore.IPv6: "ip6 "}[family] + nftablesTable
		look(iptrestore.NFT, family, nftablesTable, "", report.Leftover{
			Where:  "nftables table " + table,
			Remedy: "run nft delete table " + table + " on this node, or reboot it",
		})
	}
	return found, errors.Join(failures...)
}

// DeleteNftablesTable removes the rules of kube-proxy's nftables mode, if any.
func DeleteNftablesTable(ctx context.Context, family iptrestore.Family) error {
	if names, _ := chains(ctx, iptrestore.NFT, family, nftablesTable); len(names) == 0 {
		return nil // Also where the kernel has no nf_tables.
	}
	if err := deleteTable(family, nftablesTable); err != nil {
		return fmt.Errorf("delete the %s nftables table %s: %w", family, nftablesTable, err)
	}
	return nil
}
