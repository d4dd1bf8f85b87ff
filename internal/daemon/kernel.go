package daemon

import (
	"context"
	"errors"
	"io/fs"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/sysctl"
)

// InitOnly writes the sysctls that an unprivileged daemon cannot.
func (d *Daemon) InitOnly(ctx context.Context) {
	err := d.applyConntrack()
	if d.Settings.LocalhostNodePorts() {
		err = errors.Join(err, d.Kernel.Set(sysctl.RouteLocalnet, 1))
	}
	warnAboutSysctls(ctx, err)
}

// applyConntrack writes the conntrack sysctls. They exist only once the module is
// loaded, which on a node that has just booted nothing may have done yet.
func (d *Daemon) applyConntrack() error {
	load := d.loadConntrack
	if load == nil {
		load = sysctl.LoadConntrack
	}
	err := d.Kernel.ApplyConntrack(d.Settings.Conntrack())
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if loadErr := load(); loadErr != nil {
		return errors.Join(err, loadErr)
	}
	return d.Kernel.ApplyConntrack(d.Settings.Conntrack())
}

// warnAboutSysctls only warns, because a proxy with the kernel's own limits is
// better than none.
func warnAboutSysctls(ctx context.Context, err error) {
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot set some sysctls; going on with the kernel's values")
	}
}

func (d *Daemon) adjustOOMScore(ctx context.Context) {
	score := int(*d.Settings.Config.OOMScoreAdj)
	if err := d.Kernel.SetOOMScoreAdj(score); err != nil {
		klog.FromContext(ctx).Info("Cannot set the OOM score; going on without", "oomScoreAdj", score, "err", err)
	}
}
