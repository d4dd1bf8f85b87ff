package takeover

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// loopbackTable has the guard of loopback alone, as KUBE-FIREWALL does in iptables.
var loopbackTable = kernel.Table{Family: ipfamily.IPv4, Name: "sluice-loopback"}

// deleteNftablesTable deletes the table of Service rules, and keeps its guard of
// loopback for as long as route_localnet would let neighbours reach the node's
// loopback services (CVE-2020-8558). The sysctl itself stays on: other programs'
// DNAT to loopback may have come to rely on it, and the guard lets that pass.
func deleteNftablesTable(family ipfamily.Family) error {
	if has, err := host.HasNftablesTable(family); !has {
		return err
	}
	// A sysctl that cannot be read was not set by a proxy.
	if on, _ := sysctl.Host.Get(sysctl.RouteLocalnet); on != 0 && family == loopbackTable.Family {
		if err := guardLoopback(); err != nil {
			return fmt.Errorf("keep the guard of loopback in the nftables table ip %s: %w", loopbackTable.Name, err)
		}
	}
	batch := kernel.NewBatch(kernel.Table{Family: family, Name: layout.Table})
	batch.DeleteTable()
	if err := commit(batch); err != nil {
		return fmt.Errorf("delete the nftables table %s: %w", host.NftablesTable(family), err)
	}
	return nil
}

func guardLoopback() error {
	const chain = "input"
	ip, loopback := ruleset.For(loopbackTable.Family), netip.MustParsePrefix("127.0.0.0/8")
	batch := kernel.NewBatch(loopbackTable)
	batch.AddTable()
	batch.AddChain(chain, ruleset.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_IN})
	batch.SetRules(chain, []ruleset.Rule{ruleset.Join(
		ruleset.Within(ip.Destination, ruleset.Is, loopback), ruleset.Within(ip.Source, ruleset.IsNot, loopback),
		ruleset.Unanswered, ruleset.Unchanged, ruleset.Drop,
	)})
	return commit(batch)
}

func commit(batch *kernel.Batch) error {
	session, err := kernel.Dial(0)
	if err != nil {
		return err
	}
	defer session.Close()
	_, err = session.Commit(batch)
	return err
}
