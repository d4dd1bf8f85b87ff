// Package daemon wires the long-running proxy together: a source of Services,
// the proxier, the HTTP servers, the admin socket and events.
package daemon

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/health"
	"github.com/sluice/sluice/internal/ask/top"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/source/api"
	"github.com/sluice/sluice/internal/source/manifest"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/report"
)

// Daemon is one run of the proxy.
type Daemon struct {
	Settings *config.Settings
	// ConfigFile, if set, ends the run when it changes.
	ConfigFile string
	// Flags are shown on /flagz.
	Flags   *pflag.FlagSet
	Version string
	// Kernel is where sysctls are written.
	Kernel sysctl.Root

	started      time.Time
	tasks        *errgroup.Group
	registry     metrics.KubeRegistry
	relay        relay
	recorder     *recorder
	sourceStatus func() report.Source

	loadConntrack func() error // a test's stand-in for sysctl.LoadConntrack
}

// Run serves until ctx ends, which is no error, or until a part fails. Either
// way the rules stay in the kernel.
func (d *Daemon) Run(ctx context.Context) error {
	klog.FromContext(ctx).Info("Starting Sluice", "version", d.Version, "node", d.Settings.NodeName)
	d.started, d.registry = time.Now(), metrics.NewKubeRegistry()
	var running context.Context
	d.tasks, running = errgroup.WithContext(ctx)
	d.tasks.Go(func() error { return d.run(running) })
	if err := d.tasks.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func (d *Daemon) run(ctx context.Context) error {
	d.watchConfig(ctx)
	// The first lists arrive while the rest starts.
	if err := d.startSource(ctx); err != nil {
		return err
	}
	if err := d.startServers(ctx); err != nil {
		return err
	}
	d.adjustOOMScore(ctx)
	p, err := d.newProxier(ctx)
	if err != nil {
		return err
	}
	d.relay.attach(p)
	if path := d.Settings.AdminSocket; path != "" {
		d.spawn(ctx, func(ctx context.Context) { admin.Run(ctx, path, node{p, d}) })
	}
	if s := d.Settings; len(s.ServiceMetrics) > 0 {
		exporter := top.NewExporter(d.registry, s.ServiceMetrics, s.ServiceMetricsLimit)
		d.spawn(ctx, func(ctx context.Context) { exporter.Run(ctx, p.Owners) })
	}
	d.recorder.starting()
	d.spawn(ctx, d.trimMemory)
	return p.Run(ctx)
}

// spawn runs a task that cannot fail until ctx ends.
func (d *Daemon) spawn(ctx context.Context, task func(context.Context)) {
	d.tasks.Go(func() error {
		task(ctx)
		return nil
	})
}

func (d *Daemon) watchConfig(ctx context.Context) {
	if d.ConfigFile == "" {
		return
	}
	watch, err := watchConfigFile(d.ConfigFile)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot watch the configuration file; restart Sluice after changing it",
			"path", d.ConfigFile)
		return
	}
	d.tasks.Go(func() error { return watch(ctx) })
}

func (d *Daemon) startSource(ctx context.Context) error {
	s := d.Settings
	if s.Manifests != "" {
		source := manifest.New(s.Manifests, s.NodeName, d.relay.apply)
		d.sourceStatus = source.Status
		d.tasks.Go(func() error { return source.Run(ctx) })
		return nil
	}
	connection, err := s.RESTConfig()
	if err != nil {
		return err
	}
	connection.UserAgent = fmt.Sprintf("sluice/%s (%s/%s)", d.Version, runtime.GOOS, runtime.GOARCH)
	var serversFile string
	if s.AdminSocket != "" {
		serversFile = s.AdminSocket + ".apiservers"
	}
	failover := api.NewFailover(connection, serversFile, d.relay.apply)
	source, err := api.New(failover.Config(), s.NodeName, d.relay.apply)
	if err != nil {
		return fmt.Errorf("set up the API client: %w", err)
	}
	d.recorder, err = newRecorder(failover.Config(), s.NodeName)
	if err != nil {
		return fmt.Errorf("set up the API client for events: %w", err)
	}
	source.Restart, source.Failover = host.MayHaveServiceRules(), failover
	source.ServiceCIDRs, source.NodeAddresses = s.Behavior().GuardsClusterIPs(), s.Behavior().MakesAddressesLocal()
	source.Register(d.registry)
	d.sourceStatus = source.Status
	d.spawn(ctx, source.Run)
	d.spawn(ctx, failover.Run)
	d.spawn(ctx, d.recorder.run)
	return nil
}

func (d *Daemon) startServers(ctx context.Context) error {
	c := d.Settings.Config
	metricsHandler, err := d.metricsHandler(d.registry)
	if err != nil {
		return err
	}
	for _, e := range []*endpoint{
		{
			name: "health", address: c.HealthzBindAddress, failureReason: "FailedToStartProxierHealthcheck",
			handler: health.WithProgress(health.NewHandler(d.relay.health, d.registry), d.status),
		},
		{
			name: "metrics", address: c.MetricsBindAddress, handler: metricsHandler,
			failureReason: "FailedToStartMetricServer",
		},
	} {
		if e.address == "" {
			continue
		}
		if err := e.listen(); err != nil {
			if c.BindAddressHardFail {
				d.recorder.failedToStart(ctx, e.failureReason, err)
				return err
			}
			klog.FromContext(ctx).Error(err, "Cannot bind an address; retrying until it is free")
			if e.name == "health" {
				e.bound = d.standBy(ctx, e)
			}
		}
		d.spawn(ctx, e.serve)
	}
	return nil
}

func (d *Daemon) newProxier(ctx context.Context) (*proxier.Proxier, error) {
	settings := d.Settings.Proxier()
	settings.Registry = d.registry
	if d.recorder != nil {
		settings.Recorder = d.recorder
	}
	// The rules depend on tcp_be_liberal, so the sysctls come first. On a kernel
	// without conntrack's netlink module they appear only with the proxier's probes.
	warnAboutSysctls(ctx, d.applyModeSysctls())
	sysctlErr := d.applyConntrack()
	p, err := proxier.New(ctx, settings)
	if err == nil && sysctlErr != nil {
		warnAboutSysctls(ctx, d.Kernel.ApplyConntrack(d.Settings.Conntrack()))
	}
	return p, err
}
