package proxier

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/iptrestore"
	"golang.org/x/sys/unix"
)

// Cleanup removes this proxy's and kube-proxy's iptables rules from a backend,
// in both families. Without a backend it cleans both, and also removes the
// tables of kube-proxy's nftables mode. KUBE-FIREWALL stays: it is the
// kubelet's too, and route_localnet still needs its guard.
func Cleanup(ctx context.Context, backend iptrestore.Backend) error {
	var failures []error
	for _, family := range host.Families {
		for _, b := range host.Backends {
			if backend != "" && b != backend {
				continue
			}
			// A backend that the node lacks has no rules.
			if err := cleanup(ctx, b, family); err != nil && !errors.Is(err, exec.ErrNotFound) && !errors.Is(err, unix.EPROTONOSUPPORT) {
				failures = append(failures, fmt.Errorf("clean %s on the %s backend: %w", family, b, err))
			}
		}
		if backend == "" {
			failures = append(failures, host.DeleteNftablesTable(ctx, family))
		}
	}
	return errors.Join(failures...)
}

func cleanup(ctx context.Context, backend iptrestore.Backend, family iptrestore.Family) error {
	kernel, err := iptrestore.Open(ctx, backend, family)
	if err != nil {
		return err
	}
	var options rules.Options
	writer, err := iptrestore.NewWriter(kernel, iptrestore.Config{Owned: rules.Owned(options), Jumps: rules.Jumps(options)})
	if err != nil {
		return err
	}
	return writer.RemoveAll(ctx)
}
