package config

import (
	"slices"

	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/proxier"
)

// apiService is always probed, unless probing is off.
const apiService = "default/kubernetes"

// Proxier returns the data plane's settings. The caller adds the metrics
// registry and the event recorder.
func (s *Settings) Proxier() proxier.Config {
	c := s.Config
	config := proxier.Config{
		NodeName:               s.NodeName,
		BindAddress:            s.bindAddress,
		DetectLocalMode:        string(c.DetectLocalMode),
		ClusterCIDRs:           s.clusterCIDRs,
		PodBridgeInterface:     c.DetectLocal.BridgeInterface,
		PodInterfaceNamePrefix: c.DetectLocal.InterfaceNamePrefix,
		NodePortAddresses:      c.NodePortAddresses,
		MasqueradeAll:          c.IPTables.MasqueradeAll,
		MasqueradeBit:          int(*c.IPTables.MasqueradeBit),
		LocalhostNodePorts:     *c.IPTables.LocalhostNodePorts,
		IgnoreExternalIPs:      !s.Gates.Enabled(gateExternalIPs),
		SyncPeriod:             c.IPTables.SyncPeriod.Duration,
		MinSyncPeriod:          c.IPTables.MinSyncPeriod.Duration,
		NodePortHold:           nodeport.Mode(s.NodePortHold),
		ProbeInterval:          s.ProbeInterval,
		ProbeLimit:             s.ProbeLimit,
	}
	if s.Backend != backendAuto {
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
