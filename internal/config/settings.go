package config

import (
	"fmt"
	"os"

	"k8s.io/component-base/featuregate"
	"k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Settings is a configuration that has passed validation.
type Settings struct {
	Own
	// Config has every default filled in, and its addresses in canonical form.
	// An empty listen address means that the server is off.
	Config *v1alpha1.KubeProxyConfiguration
	Gates  featuregate.FeatureGate
	// Warnings name what was ignored. They wait here until logging is set up.
	Warnings []string

	master    string
	modeGiven bool
}

func (s *Settings) warnf(format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

// Conntrack returns the wanted conntrack sysctls.
func (s *Settings) Conntrack() sysctl.Conntrack {
	c := s.Config.Conntrack
	return sysctl.Conntrack{
		MaxPerCore:     int(*c.MaxPerCore),
		Min:            int(*c.Min),
		TCPEstablished: c.TCPEstablishedTimeout.Duration,
		TCPCloseWait:   c.TCPCloseWaitTimeout.Duration,
		UDP:            c.UDPTimeout.Duration,
		UDPStream:      c.UDPStreamTimeout.Duration,
		TCPBeLiberal:   c.TCPBeLiberal,
	}
}

// WriteFile saves the settings as a KubeProxyConfiguration.
func (s *Settings) WriteFile(path string) error {
	text, err := yaml.Marshal(s.Config)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}

// LocalhostNodePorts reports whether NodePorts are served on IPv4 loopback.
func (s *Settings) LocalhostNodePorts() bool {
	planner, err := plan.NewPlanner(s.Proxier().Options)
	return err == nil && planner.Policy(ipfamily.IPv4).LocalhostNodePorts
}
