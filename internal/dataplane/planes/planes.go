// Package planes is the one place that knows every data plane: it chooses one,
// and cleans up after all.
package planes

import (
	"context"
	"errors"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Choose returns the driver for this node. It detects the backend if none is given.
func Choose(ctx context.Context, backend iptrestore.Backend) (dataplane.Driver, error) {
	if backend == "" {
		var err error
		if backend, _, err = host.DetectBackend(ctx); err != nil {
			return nil, err
		}
	}
	return iptables.New(backend), nil
}

// Offline is Choose without a look at the kernel, for a driver that only previews.
func Offline(backend iptrestore.Backend) dataplane.Driver { return iptables.New(backend) }

// Cleanup removes this proxy's and kube-proxy's iptables rules from a backend,
// in both families. Without a backend it cleans both, and also removes the
// tables of kube-proxy's nftables mode.
func Cleanup(ctx context.Context, backend iptrestore.Backend) error {
	var failures []error
	for _, family := range ipfamily.All() {
		for _, b := range host.Backends {
			if backend == "" || b == backend {
				failures = append(failures, iptables.New(b).Cleanup(ctx, family))
			}
		}
		if backend == "" {
			failures = append(failures, host.DeleteNftablesTable(ctx, family))
		}
	}
	return errors.Join(failures...)
}

// CountedPackets reads the counters of dataplane.Features.Accounting. One that
// cannot be read is nil.
func CountedPackets() (invalidDropped, localhostAccepted *uint64) {
	counts, _ := host.CountedPackets()
	counted := func(name string) *uint64 {
		if packets, ok := counts[name]; ok {
			return &packets
		}
		return nil
	}
	return counted(rules.InvalidCounter), counted(rules.LocalhostCounter)
}
