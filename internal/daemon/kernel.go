package daemon

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/sysctl"
)

// InitOnly writes the sysctls that an unprivileged daemon cannot.
func (d *Daemon) InitOnly(ctx context.Context) {
	err := d.Kernel.ApplyConntrack(d.Settings.Conntrack())
	if d.Settings.LocalhostNodePorts() {
		err = errors.Join(err, d.Kernel.Set(sysctl.RouteLocalnet, 1))
	}
	warnAboutSysctls(ctx, err)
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
