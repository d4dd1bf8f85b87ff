package config

import (
	"slices"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/proxier"
)

// apiService is always probed, unless probing is off.
const apiService = "default/kubernetes"

// Proxier returns the data plane's settings. The caller adds the metrics
// registry and the event recorder.
func (s *Settings) Proxier() proxier.Config {
	c, own := s.Config, sectionOf(s.Config)
	config := proxier.Config{
		NodeName:               s.NodeName,
		BindAddress:            s.bindAddress,
		DetectLocalMode:        string(c.DetectLocalMode),
		ClusterCIDRs:           s.clusterCIDRs,
		PodBridgeInterface:     c.DetectLocal.BridgeInterface,
		PodInterfaceNamePrefix: c.DetectLocal.InterfaceNamePrefix,
		NodePortAddresses:      c.NodePortAddresses,
		MasqueradeAll:          *own.masqueradeAll,
		MasqueradeBit:          int(*own.masqueradeBit),
		LocalhostNodePorts:     s.localhostAllowed(),
		IgnoreExternalIPs:      !s.Gates.Enabled(gateExternalIPs),
		SyncPeriod:             *own.syncPeriod,
		MinSyncPeriod:          *own.minSyncPeriod,
		NodePortHold:           nodeport.Mode(s.NodePortHold),
		NeverHold:              s.neverHold,
		ProbeInterval:          s.ProbeInterval,
		ProbeLimit:             s.ProbeLimit,
		Scheduler:              s.scheduler().String(),
		WaitForOtherProxy:      s.WaitForOtherProxy,
		MetricsAddress:         c.MetricsBindAddress,
		RetireLeftovers:        s.RetireLeftovers,
		IPVSExcludeCIDRs:       s.excludeCIDRs,
		IPVSDrainLimit:         s.IPVSDrainLimit,
	}
	if s.modeGiven {
		config.Mode = string(c.Mode)
	}
	if s.Dataplane != auto {
		config.Dataplane = s.Dataplane
	}
	if s.Backend != auto {
		config.Backend = iptrestore.Backend(s.Backend)
	}
	if s.ProbeEndpoints {
		config.ProbeServices = []string{apiService}
		for _, service := range s.ProbeServices {
			if !slices.Contains(config.ProbeServices, service) {
				config.ProbeServices = append(config.ProbeServices, service)
			}
		}
	}
	return config
}

// Plan returns the part of Proxier that shapes a plan.
func (s *Settings) Plan() plan.Options {
	c := s.Proxier()
	return plan.Options{
		NodeName: c.NodeName, BindAddress: c.BindAddress, Mode: c.Mode, Scheduler: c.Scheduler, DetectLocalMode: c.DetectLocalMode,
		ClusterCIDRs: c.ClusterCIDRs, PodBridgeInterface: c.PodBridgeInterface, PodInterfaceNamePrefix: c.PodInterfaceNamePrefix,
		NodePortAddresses: c.NodePortAddresses, LocalhostNodePorts: c.LocalhostNodePorts, MasqueradeAll: c.MasqueradeAll,
		MasqueradeBit: c.MasqueradeBit, IgnoreExternalIPs: c.IgnoreExternalIPs,
	}
}
