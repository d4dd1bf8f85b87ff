package running

import (
	"context"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// ipvsFilter is a filter chain of kube-proxy's ipvs mode.
const ipvsFilter = "KUBE-IPVS-FILTER"

// Backend returns the iptables backend that a running proxy writes to. It chose
// at its start, perhaps before the kubelet left a hint, so its rules count first.
func Backend(ctx context.Context) (iptrestore.Backend, error) {
	withRules := slices.DeleteFunc(slices.Clone(host.Backends), func(b iptrestore.Backend) bool {
		return !hasServiceRules(ctx, b)
	})
	if len(withRules) == 1 {
		return withRules[0], nil
	}
	backend, _, err := host.DetectBackend(ctx)
	return backend, err
}

func hasServiceRules(ctx context.Context, backend iptrestore.Backend) bool {
	for _, family := range ipfamily.All() {
		chains, _ := host.Chains(ctx, backend, family, rules.Filter) // Detection reports it, if no backend works.
		if slices.Contains(chains, rules.Services) || slices.Contains(chains, ipvsFilter) {
			return true
		}
	}
	return false
}
