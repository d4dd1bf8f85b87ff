package bench

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// Options says what to measure, and how thoroughly.
type Options struct {
	Profiles     []dataset.Profile
	Proxies      []Proxy
	Measurements []string
	// Upstream is the kube-proxy that a takeover starts from.
	Upstream string
	CacheDir string
	// LogDir gets what each proxy printed on each profile.
	LogDir string

	Starts           int // Of cold starts, and of restarts.
	Samples          int // Of each kind of change at rest.
	Connects         int
	ChurnRate        int // A second.
	ProbeRate        int // A second, right after a change.
	ConntrackEntries int
	StallSize        float64 // Of the disturbances, as a share of their usual size.

	Churn, Idle, Hold time.Duration
	Quiet             time.Duration // How long a proxy must have rested before a sample at rest.
	Settle            time.Duration // The longest wait for an idle machine.
	GiveUp            time.Duration
}

// Validate reports options that cannot give a result.
func (o Options) Validate() error {
	var errs []error
	for _, name := range o.Measurements {
		if !slices.Contains(Measurements(), name) {
			errs = append(errs,
				fmt.Errorf("no measurement is called %q: choose from %s", name, strings.Join(Measurements(), ", ")))
		}
	}
	if min(o.Starts, o.Samples, o.Connects, o.ChurnRate, o.ProbeRate, o.ConntrackEntries) < 1 {
		errs = append(errs, errors.New("counts and rates must be at least 1"))
	}
	if !(o.StallSize > 0 && o.StallSize <= 10) {
		errs = append(errs, errors.New("the stall size must be above 0 and at most 10"))
	}
	if min(o.Churn, o.Idle, o.Hold, o.Quiet, o.GiveUp) <= 0 {
		errs = append(errs, errors.New("durations must be above zero"))
	} else if o.updatesIn(o.Churn) < 2*markerEvery {
		errs = append(errs, fmt.Errorf("churn must be long and fast enough for %d updates", 2*markerEvery))
	}
	return errors.Join(errs...)
}

func (o Options) wants(measurement string) bool { return slices.Contains(o.Measurements, measurement) }

func (o Options) updatesIn(d time.Duration) int { return int(d.Seconds() * float64(o.ChurnRate)) }

// Mode is an iptables backend, or the nftables mode.
type Mode string

const (
	modeNFT      = Mode(lab.NFT)
	modeLegacy   = Mode(lab.Legacy)
	modeNFTables = Mode(lab.NFTables)
)

// Proxy is a binary that takes kube-proxy's flags, in one mode.
type Proxy struct {
	Name   string
	Binary string
	Mode   Mode
	// Scheduler, if set, makes Sluice stand in for the ipvs mode with that scheduler.
	Scheduler string
}

var customProxy = regexp.MustCompile(`^([\w.-]+)=(nft|legacy|nftables):(.+)$`)

// ParseProxy reads one of the standard names, or NAME=MODE:BINARY. Sluice's may end in "+" and a scheduler of IPVS.
func ParseProxy(spec, sluice, upstream string) (Proxy, error) {
	switch name, scheduler, _ := strings.Cut(spec, "+"); name {
	case results.SluiceNFT, results.SluiceLegacy, results.SluiceNFTables:
		return Proxy{spec, sluice, Mode(strings.TrimPrefix(name, "sluice-")), scheduler}, nil
	case results.UpstreamNFT, results.UpstreamLegacy, results.UpstreamNFTables:
		return Proxy{Name: name, Binary: upstream, Mode: Mode(strings.TrimPrefix(name, "upstream-"))}, nil
	}
	if m := customProxy.FindStringSubmatch(spec); m != nil {
		return Proxy{Name: m[1], Binary: m[3], Mode: Mode(m[2])}, nil
	}
	return Proxy{},
		fmt.Errorf("proxy %q: want sluice-{nft,legacy,nftables}[+SCHEDULER], "+
			"upstream-{nft,legacy,nftables} or NAME={nft,legacy,nftables}:BINARY", spec)
}

func (p Proxy) options(kubeconfig string) lab.ProxyOptions {
	// The range covers the endpoints and the client, so that no probe is masqueraded.
	o := lab.ProxyOptions{Binary: p.Binary, Kubeconfig: kubeconfig, Flags: []string{"--cluster-cidr=10.128.0.0/9"}}
	switch {
	case p.Scheduler != "":
		o.Flags, o.Backend = append(o.Flags, "--proxy-mode=ipvs", "--ipvs-scheduler="+p.Scheduler), lab.Backend(p.Mode)
	case p.Mode == modeNFTables:
		o.Flags = append(o.Flags, "--proxy-mode=nftables")
	default:
		o.Flags, o.Backend = append(o.Flags, "--proxy-mode=iptables"), lab.Backend(p.Mode)
	}
	return o
}
