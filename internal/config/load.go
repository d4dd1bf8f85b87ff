package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice/sluice/internal/plan"
)

// Load combines the parsed flags with the environment and the configuration
// file. Its error names every wrong value.
func (o *Options) Load() (*Settings, error) {
	if err := o.readEnvironment(); err != nil {
		return nil, err
	}
	s := &Settings{Own: o.own, master: o.master}
	if o.ConfigFile == "" {
		o.fromFlags(s)
	} else if err := o.fromFile(s); err != nil {
		return nil, fmt.Errorf("configuration file %s: %w", o.ConfigFile, err)
	}
	if o.Cleanup && !slices.Contains(plan.Modes, string(s.Config.Mode)) {
		s.Config.Mode = "" // Installers name the mode that they leave, whatever it was, and cleaning covers all.
	}
	s.applyMode()
	if err := s.resolveNodeName(o.flag("hostname-override")); err != nil {
		return nil, err
	}
	if err := s.validate(); err != nil {
		return nil, fmt.Errorf("invalid configuration: %w", err)
	}
	return s, nil
}

// readEnvironment gives each of Sluice's own flags that the command line left
// out the value of its variable.
func (o *Options) readEnvironment() error {
	var errs []error
	o.groups.FlagSets[groupOwn].VisitAll(func(f *pflag.Flag) {
		name := environmentName(f.Name)
		text, set := os.LookupEnv(name)
		text = strings.TrimSpace(text)
		if f.Changed || !set || text == "" && f.Name != "admin-socket" { // Whose empty value means off.
			return
		}
		if err := f.Value.Set(text); err != nil {
			errs = append(errs, fmt.Errorf("%s: invalid value %q: must be of type %s", name, text, f.Value.Type()))
		}
		f.Changed = true
	})
	return errors.Join(errs...)
}

// fromFlags takes zeros literally, where a file's would mean the default.
func (o *Options) fromFlags(s *Settings) {
	c := o.config.DeepCopy()
	s.Config = c
	// The nftables mode has no flags of its own, and shares all but one of the iptables mode's.
	c.NFTables.SyncPeriod, c.NFTables.MinSyncPeriod = c.IPTables.SyncPeriod, c.IPTables.MinSyncPeriod
	c.NFTables.MasqueradeAll = c.IPTables.MasqueradeAll
	if c.Mode == modeNFTables && *c.IPTables.MasqueradeBit != *c.NFTables.MasqueradeBit {
		s.warnf("--iptables-masquerade-bit has no effect in the nftables mode: set nftables.masqueradeBit in a file")
	}
	orDefault(&c.DetectLocalMode, detectClusterCIDR)
	orDefault(&c.BindAddress, o.flag("bind-address").DefValue)
	c.HealthzBindAddress = listenAddress(o.flag("healthz-bind-address"), o.healthzPort)
	c.MetricsBindAddress = listenAddress(o.flag("metrics-bind-address"), o.metricsPort)
}

func listenAddress(address *pflag.Flag, port int32) string {
	if port == 0 {
		return ""
	}
	return withPort(cmp.Or(address.Value.String(), address.DefValue), port)
}

// fromFile reads the file, and lays the few flags over it that kube-proxy
// honours beside one.
func (o *Options) fromFile(s *Settings) (err error) {
	s.Config, s.Warnings, err = readFile(o.ConfigFile)
	if err != nil {
		return err
	}
	for i, warning := range s.Warnings {
		s.Warnings[i] = o.ConfigFile + ": " + warning
	}
	applyDefaults(s.Config)

	from, to := &o.config.Logging, &s.Config.Logging
	overrides := map[string]func(){
		"hostname-override": func() {
			s.Config.HostnameOverride = cmp.Or(o.config.HostnameOverride, s.Config.HostnameOverride)
		},
		"v":                         func() { to.Verbosity = from.Verbosity },
		"vmodule":                   func() { to.VModule = from.VModule },
		"logging-format":            func() { to.Format = from.Format },
		"log-flush-frequency":       func() { to.FlushFrequency = from.FlushFrequency },
		"log-text-split-stream":     func() { to.Options.Text.SplitStream = from.Options.Text.SplitStream },
		"log-text-info-buffer-size": func() { to.Options.Text.InfoBufferSize = from.Options.Text.InfoBufferSize },
		"log-json-split-stream":     func() { to.Options.JSON.SplitStream = from.Options.JSON.SplitStream },
		"log-json-info-buffer-size": func() { to.Options.JSON.InfoBufferSize = from.Options.JSON.InfoBufferSize },
	}
	for _, name := range slices.Sorted(maps.Keys(fileKeys)) {
		if !o.flag(name).Changed {
			continue
		}
		if override := overrides[name]; override != nil {
			override()
		} else {
			s.warnf("--%s is ignored beside --config: set %s in the file", name, fileKeys[name])
		}
	}
	return nil
}

func (s *Settings) resolveNodeName(override *pflag.Flag) error {
	name := s.Config.HostnameOverride
	if name == "" {
		var err error
		name, err = os.Hostname()
		if err != nil {
			return fmt.Errorf("read the host name (or set --hostname-override): %w", err)
		}
	}
	s.NodeName = strings.ToLower(strings.TrimSpace(name))
	if s.NodeName == "" {
		return fmt.Errorf("%s: the node name is blank", describe(override.Name))
	}
	// Only a warning: kube-proxy serves under such a name, so a swap must too.
	if s.Config.HostnameOverride != "" && len(validation.IsDNS1123Subdomain(s.NodeName)) > 0 {
		s.warnf("%s: no Node can be called %q, so no endpoint will count as local", describe(override.Name), name)
	}
	if override.Value.String() != "" {
		s.Config.HostnameOverride = s.NodeName
	}
	return nil
}
