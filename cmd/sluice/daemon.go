package main

import (
	"context"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/component-base/logs"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/daemon"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/pkg/proxier"
)

// exitGrace bounds the shutdown. Rules outlive the process, so cutting it short loses nothing.
const exitGrace = 3 * time.Second

// runDaemon runs the proxy, or the one-off action that a flag asks for.
func runDaemon(cmd *cobra.Command, options *config.Options, version string) error {
	settings, err := options.Load()
	if err != nil {
		return err
	}
	logs.InitLogs()
	if err := logsapi.ValidateAndApply(&settings.Config.Logging, settings.Gates); err != nil {
		return err
	}
	logger := klog.Background()
	for _, warning := range settings.Warnings {
		logger.Info("Warning about the configuration", "problem", warning)
	}

	ctx, stop := signal.NotifyContext(klog.NewContext(cmd.Context(), logger), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	d := &daemon.Daemon{Settings: settings, ConfigFile: options.ConfigFile, Flags: cmd.Flags(), Version: version,
		Kernel: sysctl.Host}
	switch {
	case options.WriteConfigTo != "":
		err = settings.WriteFile(options.WriteConfigTo)
	case options.Cleanup:
		c := settings.Proxier()
		err = proxier.Cleanup(ctx, c.Backend, c.IPVSExcludeCIDRs...)
	case options.InitOnly:
		d.InitOnly(ctx)
	default:
		err = serve(ctx, d)
	}
	if err != nil {
		// Through the logger, so that a JSON log stays JSON to its last line.
		logger.Error(err, "Exiting")
		return cli.ExitError{Code: 1}
	}
	return nil
}

func serve(ctx context.Context, d *daemon.Daemon) error {
	done := make(chan error, 1)
	go func() { done <- d.Run(ctx) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	klog.FromContext(ctx).Info("Stopping; the rules stay in place", "cause", context.Cause(ctx).Error())
	select {
	case err := <-done:
		return err
	case <-time.After(exitGrace):
		return nil
	}
}
