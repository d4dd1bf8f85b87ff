package config

import (
	"slices"

	"github.com/sluice/sluice/pkg/proxier"
)

// apiService is always probed, unless probing is off.
const apiService = "default/kubernetes"

// Proxier returns the data plane's settings. The caller adds the metrics
// registry and the event recorder.
func (s *Settings) Proxier() proxier.Config {
	c, own := s.Config, sectionOf(s.Config)
	config := s.Own.Config
	config.DetectLocalMode, config.NodePortAddresses = string(c.DetectLocalMode), c.NodePortAddresses
	config.PodBridgeInterface = c.DetectLocal.BridgeInterface
	config.PodInterfaceNamePrefix = c.DetectLocal.InterfaceNamePrefix
	config.MasqueradeAll, config.MasqueradeBit = *own.masqueradeAll, int(*own.masqueradeBit)
	config.LocalhostNodePorts, config.IgnoreExternalIPs = s.localhostAllowed(), !s.Gates.Enabled(gateExternalIPs)
	config.SyncPeriod, config.MinSyncPeriod = *own.syncPeriod, *own.minSyncPeriod
	config.Scheduler, config.MetricsAddress = s.scheduler().String(), c.MetricsBindAddress
	if s.modeGiven {
		config.Mode = string(c.Mode)
	}
	if s.Dataplane == auto {
		config.Dataplane = ""
	}
	if s.Backend == auto {
		config.Backend = ""
	}
	config.ProbeServices = nil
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
