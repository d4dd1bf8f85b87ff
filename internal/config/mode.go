package config

import (
	"cmp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// The proxy modes. A mode chooses a section of the settings, the default scheduler
// and a plan.Behavior. It only suggests a data plane.
const (
	modeIPTables = plan.ModeIPTables
	modeIPVS     = plan.ModeIPVS
	modeNFTables = plan.ModeNFTables
)

const defaultSyncPeriod = 30 * time.Second

// ipvsSchedulers maps those of IPVS that Sluice has. kube-proxy gives all
// endpoints the same weight, so wrr is rr, and wlc is lc.
// sed and nq then also pick the endpoint with the fewest connections.
var ipvsSchedulers = map[string]model.Scheduler{
	"": model.RoundRobin, "rr": model.RoundRobin, "wrr": model.RoundRobin,
	"sh": model.SourceHash, "mh": model.SourceHash,
	"lc": model.LeastConnection, "wlc": model.LeastConnection, "sed": model.LeastConnection,
	"nq": model.LeastConnection,
}

// section points at the settings whose place in the file depends on the mode.
type section struct {
	syncPeriod, minSyncPeriod *time.Duration
	masqueradeAll             *bool
	masqueradeBit             *int32
}

func sectionOf(c *v1alpha1.KubeProxyConfiguration) section {
	switch c.Mode {
	case modeNFTables:
		return section{
			&c.NFTables.SyncPeriod.Duration, &c.NFTables.MinSyncPeriod.Duration, &c.NFTables.MasqueradeAll,
			c.NFTables.MasqueradeBit,
		}
	case modeIPVS:
		return section{
			&c.IPVS.SyncPeriod.Duration, &c.IPVS.MinSyncPeriod.Duration, &c.IPTables.MasqueradeAll,
			c.IPTables.MasqueradeBit,
		}
	}
	return section{
		&c.IPTables.SyncPeriod.Duration, &c.IPTables.MinSyncPeriod.Duration, &c.IPTables.MasqueradeAll,
		c.IPTables.MasqueradeBit,
	}
}

// applyMode fills in the mode's defaults, and clears the settings that only other
// modes read, as kube-proxy does.
func (s *Settings) applyMode() {
	c := s.Config
	s.modeGiven = c.Mode != ""
	orDefault(&c.Mode, modeIPTables)
	if s.Behavior().PrimaryNodePorts && len(c.NodePortAddresses) == 0 {
		c.NodePortAddresses = []string{"primary"}
	}
	own := sectionOf(c)
	period, minPeriod, masqueradeAll := *own.syncPeriod, *own.minSyncPeriod, *own.masqueradeAll
	for _, d := range []*metav1.Duration{
		&c.IPTables.SyncPeriod, &c.IPTables.MinSyncPeriod, &c.IPVS.SyncPeriod, &c.IPVS.MinSyncPeriod,
		&c.NFTables.SyncPeriod, &c.NFTables.MinSyncPeriod,
	} {
		d.Duration = 0
	}
	c.IPTables.MasqueradeAll, c.NFTables.MasqueradeAll = false, false
	*own.syncPeriod, *own.minSyncPeriod, *own.masqueradeAll = period, minPeriod, masqueradeAll
}

// describeInMode is describe, but gives the iptables mode's settings their names in the mode in force.
func (s *Settings) describeInMode(flag string) string {
	switch name := describe(flag); {
	case s.Config.Mode == modeNFTables:
		return strings.Replace(name, "iptables.", "nftables.", 1)
	case s.Config.Mode == modeIPVS && strings.HasSuffix(flag, "sync-period"):
		return describe(strings.Replace(flag, modeIPTables, modeIPVS, 1))
	default:
		return name
	}
}

func (s *Settings) validateMode(p *problems) {
	c := s.Config
	p.oneOf("proxy-mode", string(c.Mode))
	for _, text := range c.IPVS.ExcludeCIDRs {
		// In another mode kube-proxy does not read these, so they may be anything.
		prefix, ok := model.ParsePrefix(text)
		require(p, ok || c.Mode != modeIPVS, "ipvs-exclude-cidrs", text, "must be a CIDR, such as 192.0.2.0/24")
		if ok {
			s.IPVSExcludeCIDRs = append(s.IPVSExcludeCIDRs, prefix)
		}
	}
	if c.Mode != modeIPVS {
		return
	}
	if _, known := ipvsSchedulers[c.IPVS.Scheduler]; !known {
		s.warnf("%s: Sluice has no scheduler like %q, and uses %s", describe("ipvs-scheduler"), c.IPVS.Scheduler,
			model.RoundRobin)
	}
	for _, timeout := range []struct {
		flag  string
		value metav1.Duration
	}{
		{"ipvs-tcp-timeout", c.IPVS.TCPTimeout},
		{"ipvs-tcpfin-timeout", c.IPVS.TCPFinTimeout},
		{"ipvs-udp-timeout", c.IPVS.UDPTimeout},
	} {
		notNegative(p, timeout.flag, timeout.value.Duration)
		if timeout.value.Duration > 0 {
			s.warnf("%s has no effect: connections time out by the conntrack settings", describe(timeout.flag))
		}
	}
}

// Behavior returns that of the mode.
func (s *Settings) Behavior() plan.Behavior { return plan.BehaviorOf(string(s.Config.Mode)) }

// StrictARP reports whether the node must not answer ARP for the addresses of Services.
func (s *Settings) StrictARP() bool {
	return s.Behavior().MakesAddressesLocal() && s.Config.IPVS.StrictARP
}

// scheduler returns the default for all Services.
func (s *Settings) scheduler() model.Scheduler {
	if s.Config.Mode != modeIPVS {
		return model.Random
	}
	return cmp.Or(ipvsSchedulers[s.Config.IPVS.Scheduler], model.RoundRobin)
}

// localhostAllowed reports whether the mode and its settings allow NodePorts on loopback.
// The nftables mode wants loopback asked for by name: "all" or 0.0.0.0/0 is not enough.
func (s *Settings) localhostAllowed() bool {
	if s.Config.Mode == modeNFTables {
		return s.Gates.Enabled(gateLocalhostNodePorts) && slices.ContainsFunc(s.Config.NodePortAddresses, namesLoopback)
	}
	return s.Config.Mode == modeIPTables && *s.Config.IPTables.LocalhostNodePorts
}

func namesLoopback(nodePortAddress string) bool {
	prefix, _ := model.ParsePrefix(nodePortAddress)
	return nodePortAddress == "localhost" || prefix.Masked().Addr().IsLoopback()
}
