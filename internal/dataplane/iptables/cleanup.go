package iptables

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Cleanup removes this proxy's and kube-proxy's rules of one family from the
// backend. KUBE-FIREWALL stays: it is the kubelet's too, and route_localnet still
// needs its guard. A backend that the node lacks has no rules, which is no error.
func (d *Driver) Cleanup(ctx context.Context, family ipfamily.Family) error {
	err := d.removeAll(ctx, family)
	if err == nil || errors.Is(err, exec.ErrNotFound) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil
	}
	return fmt.Errorf("clean %s on the %s backend: %w", family, d.backend, err)
}

func (d *Driver) removeAll(ctx context.Context, family ipfamily.Family) error {
	kernel, err := iptrestore.Open(ctx, d.backend, family)
	if err != nil {
		return err
	}
	var options rules.Options
	writer, err := iptrestore.NewWriter(kernel, iptrestore.Config{Owned: rules.Owned(options), Jumps: rules.Jumps(options), Lock: d.lock})
	if err != nil {
		return err
	}
	return writer.RemoveAll(ctx)
}
