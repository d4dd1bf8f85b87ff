// Package host asks the node what it has: its iptables backend and features,
// its addresses, and rules that another proxy left.
package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Backends lists all that there are, the preferred one first.
var Backends = []iptrestore.Backend{iptrestore.NFT, iptrestore.Legacy}

// DetectBackend returns the backend in which the kubelet keeps its hint chains.
// Without a hint it returns nft if the node has that, and else legacy. It takes no lock
// and creates no table.
//
// It fails if it cannot look where a hint may be. The error wraps
// iptrestore.ErrUnsupported only if the node is known to lack both backends.
func DetectBackend(ctx context.Context) (backend iptrestore.Backend, hinted bool, err error) {
	var usable []iptrestore.Backend
	var lacking, denied error
	for _, backend := range Backends {
		var unseen error
		for _, family := range ipfamily.All() {
			names, err := Chains(ctx, backend, family, "mangle")
			if err != nil {
				err = fmt.Errorf("%s, %s: %w", backend, family, err)
			}
			switch {
			case slices.Contains(names, "KUBE-IPTABLES-HINT") || slices.Contains(names, "KUBE-KUBELET-CANARY"):
				return backend, true, nil
			case err == nil:
				usable = append(usable, backend)
			case errors.Is(err, iptrestore.ErrUnsupported):
				lacking = errors.Join(lacking, err)
			case errors.Is(err, fs.ErrPermission): // That will not pass, and rules out the backend.
				denied = errors.Join(denied, err)
			default:
				unseen = errors.Join(unseen, err)
			}
		}
		if unseen != nil {
			return "", false, fmt.Errorf("cannot tell which iptables backend the node uses "+
				"(this needs iptables and CAP_NET_ADMIN, or --iptables-backend): %w", unseen)
		}
	}
	if len(usable) == 0 {
		const format = "no iptables backend works (this needs iptables and CAP_NET_ADMIN): %w"
		return "", false, fmt.Errorf(format, cmp.Or(denied, lacking))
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
