package config

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	zpages "k8s.io/component-base/zpages/features"
)

const (
	gateExternalIPs        featuregate.Feature = "AllowServiceExternalIPs"
	gateLocalhostNodePorts featuregate.Feature = "KubeProxyNFTablesLocalhostNodePorts"
)

// gateRelease is the Kubernetes release whose gate defaults apply.
var gateRelease = version.MajorMinor(1, 36)

// resolveGates sets the gates that Sluice knows. Installers pass the whole
// cluster's gates to every component, so the others only get a warning.
func (s *Settings) resolveGates() error {
	gates := featuregate.NewVersionedFeatureGate(gateRelease)
	s.Gates = gates
	if err := errors.Join(
		logsapi.AddFeatureGates(gates),
		zpages.AddFeatureGates(gates),
		gates.Add(map[featuregate.Feature]featuregate.FeatureSpec{
			gateExternalIPs:        {Default: true, PreRelease: featuregate.Beta},
			gateLocalhostNodePorts: {Default: false, PreRelease: featuregate.Alpha},
		}),
	); err != nil {
		return err
	}
	known, wanted := gates.GetAll(), map[string]bool{}
	var unknown []string
	for _, name := range slices.Sorted(maps.Keys(s.Config.FeatureGates)) {
		if _, ok := known[featuregate.Feature(name)]; ok {
			wanted[name] = s.Config.FeatureGates[name]
		} else {
			unknown = append(unknown, name)
		}
	}
	if len(unknown) > 0 {
		s.warnf("these feature gates have no effect on Sluice: %s", strings.Join(unknown, ", "))
	}
	return gates.SetFromMap(wanted)
}
