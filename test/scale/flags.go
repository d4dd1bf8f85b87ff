package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/bench"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

type flags struct {
	options           bench.Options
	profiles, proxies []string
	sluice, out       string
}

func (f *flags) register(cmd *cobra.Command) {
	set, o := cmd.Flags(), &f.options
	set.SortFlags = false
	set.StringSliceVar(&f.profiles, "profiles", []string{"10000x15"},
		"cluster sizes: SERVICESxENDPOINTS_EACH or SERVICES:ENDPOINTS_IN_ALL")
	set.StringSliceVar(&f.proxies, "proxies",
		[]string{
			results.SluiceNFT, results.SluiceLegacy, results.SluiceNFTables, results.UpstreamLegacy,
			results.UpstreamNFTables, results.UpstreamNFT,
		},
		"proxies, also as sluice-nft+rr or NAME={nft,legacy,nftables}:BINARY; with none, "+
			"only fill the cache and rewrite the report")
	set.StringSliceVar(&o.Measurements, "measure", bench.Measurements(), "measurements")
	set.StringVar(&f.out, "out", "scale-results",
		"output folder; new figures replace their like in it, and others stay")
	set.StringVar(&f.sluice, "sluice", "bin/sluice", "Sluice's binary")
	set.StringVar(&o.Upstream, "upstream", "", "upstream's binary (default: kube-proxy in KUBEBUILDER_ASSETS or PATH)")
	set.StringVar(&o.CacheDir, "cache", "",
		"folder for loaded etcd data (default: sluice/scale in the user's cache folder)")
	set.IntVar(&o.Starts, "starts", 3, "cold starts, and restarts")
	set.IntVar(&o.Samples, "samples", 9, "samples of each kind of change at rest, and of explain")
	set.IntVar(&o.Connects, "connects", 10_000, "connections for the connect time, and for the spread after a rollout")
	set.IntVar(&o.ChurnRate, "churn-rate", 20, "slice updates a second")
	set.IntVar(&o.ProbeRate, "probe-rate", 2000, "probes a second right after a change")
	set.IntVar(&o.ConntrackEntries, "conntrack-entries", 200_000, "size of the full conntrack table")
	set.Float64Var(&o.StallSize, "stall-size", 1,
		"size of what the measurements add to the profile, as a share of the usual")
	set.DurationVar(&o.Churn, "churn", 30*time.Second, "length of each churn, and of a rollout")
	set.DurationVar(&o.Idle, "idle", time.Minute, "length of the rest for idle CPU and API traffic")
	set.DurationVar(&o.Hold, "hold", 30*time.Second, "length of the long hold of the xtables lock")
	set.DurationVar(&o.Quiet, "quiet", 1100*time.Millisecond,
		"how long a proxy must have rested before a sample at rest")
	set.DurationVar(&o.Settle, "settle", 15*time.Second, "longest wait for an idle machine before a cold start")
	set.DurationVar(&o.GiveUp, "give-up", 5*time.Minute, "longest wait for a proxy")
}

// resolve checks the flags, and finds the binaries that they need.
func (f *flags) resolve() (o bench.Options, err error) {
	o = f.options
	o.LogDir = filepath.Join(f.out, "logs")
	if err := o.Validate(); err != nil {
		return o, err
	}
	for _, name := range f.profiles {
		profile, err := dataset.ParseProfile(name)
		if err != nil {
			return o, err
		}
		o.Profiles = append(o.Profiles, profile)
	}
	if o.CacheDir == "" {
		dir, err := os.UserCacheDir()
		if err != nil {
			return o, fmt.Errorf("set --cache: %w", err)
		}
		o.CacheDir = filepath.Join(dir, "sluice", "scale")
	}
	if o.Upstream == "" {
		o.Upstream, err = lab.FindBinary("kube-proxy")
		if err != nil {
			return o, err
		}
	}
	o.Proxies, err = parseProxies(f.proxies, f.sluice, o.Upstream)
	return o, err
}

func parseProxies(specs []string, sluice, upstream string) ([]bench.Proxy, error) {
	var proxies []bench.Proxy
	for _, spec := range specs {
		proxy, err := bench.ParseProxy(spec, sluice, upstream)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(proxies, func(p bench.Proxy) bool { return p.Name == proxy.Name }) {
			return nil, fmt.Errorf("proxy %s is named twice", proxy.Name)
		}
		proxy.Binary, err = exec.LookPath(proxy.Binary)
		if err != nil {
			return nil, fmt.Errorf("proxy %s: %w", proxy.Name, err)
		}
		proxy.Binary, err = filepath.Abs(proxy.Binary)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, proxy)
	}
	return proxies, nil
}
