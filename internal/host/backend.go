// Package host asks the node what it has: its iptables backend and features,
// its addresses, and rules that another proxy left.
package host

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Backends lists all that there are, the preferred one first.
var Backends = []iptrestore.Backend{iptrestore.NFT, iptrestore.Legacy}

// DetectBackend returns the backend in which the kubelet keeps its hint chains.
// Without a hint it returns nft if that works, and else legacy. It takes no lock
// and creates no table.
func DetectBackend(ctx context.Context) (backend iptrestore.Backend, hinted bool, err error) {
	var usable []iptrestore.Backend
	var failures []error
	for _, backend := range Backends {
		for _, family := range ipfamily.All() {
			names, err := Chains(ctx, backend, family, "mangle")
			if err != nil {
				failures = append(failures, fmt.Errorf("%s, %s: %w", backend, family, err))
				continue
			}
			if slices.Contains(names, "KUBE-IPTABLES-HINT") || slices.Contains(names, "KUBE-KUBELET-CANARY") {
				return backend, true, nil
			}
			usable = append(usable, backend)
		}
	}
	if len(usable) == 0 {
		return "", false, fmt.Errorf("no iptables backend works (this needs iptables and CAP_NET_ADMIN): %w", errors.Join(failures...))
	}
	return usable[0], false, nil
}

// Chains returns the names of the chains in a table of one backend and family.
func Chains(ctx context.Context, backend iptrestore.Backend, family ipfamily.Family, table string) ([]string, error) {
	kernel, err := iptrestore.Open(ctx, backend, family)
	if err != nil {
		return nil, err
	}
	return kernel.Chains(ctx, table)
}
