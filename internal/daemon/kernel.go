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
	err := errors.Join(d.applyConntrack(), d.applyModeSysctls())
	if d.Settings.LocalhostNodePorts() {
		err = errors.Join(err, d.Kernel.Set(sysctl.RouteLocalnet, 1))
	}
	warnAboutSysctls(ctx, err)
}

// applyModeSysctls writes those that kube-proxy does in this mode. It leaves IPv6
// forwarding alone, which would make the node ignore router advertisements.
func (d *Daemon) applyModeSysctls() (err error) {
	if d.Settings.Behavior().EnablesForwarding {
		err = d.Kernel.Set("net/ipv4/ip_forward", 1)
	}
	if d.Settings.StrictARP() {
		// The node then answers and asks only with the addresses of the link itself.
		err = errors.Join(err,
			d.Kernel.Set("net/ipv4/conf/all/arp_ignore", 1), d.Kernel.Set("net/ipv4/conf/all/arp_announce", 2))
	}
	return err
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
