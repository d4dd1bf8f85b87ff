package config

import (
	"errors"
	"fmt"
	"mime"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/sluice/sluice/pkg/nodeport"
)

const (
	auto = "auto"
	// maxInterfaceName is IFNAMSIZ without the NUL.
	maxInterfaceName = 15
)

var (
	interfaceName  = regexp.MustCompile(`^\w[\w.@-]*\+?$`)
	servicePattern = regexp.MustCompile(`^[a-z0-9*-]+/[a-z0-9*-]+$`)
	minorVersion   = regexp.MustCompile(`^\d+\.\d+$`)
)

// problems collects wrong values, so that one start reports them all.
type problems struct {
	errs     []error
	describe func(flag string) string
}

// describe names a setting in both of the ways that it can be given.
func describe(flag string) string {
	if key, ok := fileKeys[flag]; ok {
		return fmt.Sprintf("%s (--%s)", key, flag)
	}
	return fmt.Sprintf("--%s (%s)", flag, environmentName(flag))
}

func (p *problems) add(flag, value string, err error) {
	if err != nil {
		p.errs = append(p.errs, fmt.Errorf("%s: invalid value %q: %w", p.describe(flag), value, err))
	}
}

func require[T any](p *problems, ok bool, flag string, value T, rule string) {
	if !ok {
		p.add(flag, fmt.Sprint(value), errors.New(rule))
	}
}

// Choices gives the values of each flag that takes only a few.
func Choices() map[string][]string {
	return map[string][]string{
		"detect-local-mode": {detectClusterCIDR, detectNodeCIDR, detectBridge, detectInterfacePrefix},
		"dataplane":         {auto, "iptables", "nftables"},
		"proxy-mode":        {modeIPTables, modeNFTables, modeIPVS},
		"iptables-backend":  {auto, "nft", "legacy"},
		"nodeport-hold":     {string(nodeport.AcceptClose), string(nodeport.Reserve), string(nodeport.Off)},
	}
}

func (p *problems) oneOf(flag, value string) {
	allowed := Choices()[flag]
	require(p, slices.Contains(allowed, value), flag, value, "must be one of "+strings.Join(allowed, ", "))
}

func (p *problems) positive(flag string, value time.Duration) {
	require(p, value > 0, flag, value, "must be greater than 0")
}

func notNegative[T int32 | time.Duration](p *problems, flag string, value T) {
	require(p, value >= 0, flag, value, "must not be negative")
}

// validate checks every setting, and brings addresses into canonical form.
func (s *Settings) validate() error {
	p := &problems{describe: s.describeInMode}
	s.validateMode(p)
	s.validateAddresses(p)
	s.validateDetectLocal(p)
	s.validateNumbers(p)
	s.validateOwn(p)

	contentType := s.Config.ClientConnection.ContentType
	mediaType, _, _ := mime.ParseMediaType(contentType) // Empty, and so refused, if malformed.
	require(p, contentType == "" || mediaType == runtime.ContentTypeProtobuf || mediaType == runtime.ContentTypeJSON,
		"kube-api-content-type", contentType, "must be "+runtime.ContentTypeProtobuf+" or "+runtime.ContentTypeJSON)
	hidden := s.Config.ShowHiddenMetricsForVersion
	require(p, hidden == "" || minorVersion.MatchString(hidden),
		"show-hidden-metrics-for-version", hidden, "must be a version such as 1.33")

	if err := s.resolveGates(); err != nil {
		return errors.Join(append(p.errs, fmt.Errorf("%s: %w", describe("feature-gates"), err))...)
	}
	for _, err := range logsapi.Validate(&s.Config.Logging, s.Gates, field.NewPath("logging")) {
		p.errs = append(p.errs, err)
	}
	return errors.Join(p.errs...)
}

func (s *Settings) validateAddresses(p *problems) {
	c := s.Config
	var err error
	s.BindAddress, err = parseAddr(c.BindAddress)
	p.add("bind-address", c.BindAddress, err)
	s.ClusterCIDRs, err = parseClusterCIDRs(c.ClusterCIDR)
	if c.DetectLocalMode == detectClusterCIDR {
		p.add("cluster-cidr", c.ClusterCIDR, err)
	} else if err != nil {
		s.warnf("%s is not used in the %s mode, and is invalid: %v", describe("cluster-cidr"), c.DetectLocalMode, err)
	}

	rewrite := func(flag string, text *string, canonical func(string) (string, error)) {
		result, err := canonical(*text)
		p.add(flag, *text, err)
		*text = result
	}
	rewrite("healthz-bind-address", &c.HealthzBindAddress, canonicalListenAddress)
	rewrite("metrics-bind-address", &c.MetricsBindAddress, canonicalListenAddress)
	for i := range c.NodePortAddresses {
		rewrite("nodeport-addresses", &c.NodePortAddresses[i], canonicalNodePortAddress)
	}
}

func (s *Settings) validateDetectLocal(p *problems) {
	mode := string(s.Config.DetectLocalMode)
	p.oneOf("detect-local-mode", mode)
	check := func(flag, name string, limit int) {
		require(p, interfaceName.MatchString(name) && len(name) <= limit, flag, name,
			fmt.Sprintf("the %s mode needs an interface name of 1 to %d letters, digits or ._-@", mode, limit))
	}
	switch mode {
	case detectBridge:
		check("pod-bridge-interface", s.Config.DetectLocal.BridgeInterface, maxInterfaceName)
	case detectInterfacePrefix:
		check("pod-interface-name-prefix", s.Config.DetectLocal.InterfaceNamePrefix, maxInterfaceName-len("+"))
	}
}

func (s *Settings) validateNumbers(p *problems) {
	c := s.Config
	own := sectionOf(c)
	period, minPeriod := *own.syncPeriod, *own.minSyncPeriod
	p.positive("iptables-sync-period", period)
	p.positive("config-sync-period", c.ConfigSyncPeriod.Duration)
	notNegative(p, "iptables-min-sync-period", minPeriod)
	require(p, period <= 0 || minPeriod <= period,
		"iptables-min-sync-period", minPeriod, "must not exceed the sync period, "+period.String())

	bit, score := *own.masqueradeBit, *c.OOMScoreAdj
	require(p, 0 <= bit && bit <= 31, "iptables-masquerade-bit", bit, "must be from 0 to 31")
	require(p, -1000 <= score && score <= 1000, "oom-score-adj", score, "must be from -1000 to 1000")

	notNegative(p, "kube-api-burst", c.ClientConnection.Burst)
	notNegative(p, "conntrack-max-per-core", *c.Conntrack.MaxPerCore)
	notNegative(p, "conntrack-min", *c.Conntrack.Min)
	notNegative(p, "conntrack-tcp-timeout-established", c.Conntrack.TCPEstablishedTimeout.Duration)
	notNegative(p, "conntrack-tcp-timeout-close-wait", c.Conntrack.TCPCloseWaitTimeout.Duration)
	notNegative(p, "conntrack-udp-timeout", c.Conntrack.UDPTimeout.Duration)
	notNegative(p, "conntrack-udp-timeout-stream", c.Conntrack.UDPStreamTimeout.Duration)
}

func (s *Settings) validateOwn(p *problems) {
	p.oneOf("dataplane", s.Dataplane)
	p.oneOf("iptables-backend", string(s.Backend))
	p.positive("ipvs-drain-limit", s.IPVSDrainLimit)
	p.oneOf("nodeport-hold", string(s.NodePortHold))
	var err error
	s.NeverHold, err = nodeport.ParseRanges(s.neverHold)
	p.add("nodeport-never-hold", s.neverHold, err)
	p.positive("probe-interval", s.ProbeInterval)
	require(p, s.ProbeLimit > 0, "probe-limit", s.ProbeLimit,
		"must be greater than 0; --probe-endpoints=false turns probing off")

	services := make([]string, 0, len(s.ProbeServices))
	for _, service := range s.ProbeServices {
		service = strings.TrimSpace(service)
		if service == "" {
			continue
		}
		namespace, name, _ := strings.Cut(service, "/")
		valid := len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Label(name)) == 0
		require(p, valid, "probe-services", service, "must be namespace/name")
		services = append(services, service)
	}
	s.ProbeServices = services

	require(p, s.ServiceMetricsLimit > 0, "service-metrics-limit", s.ServiceMetricsLimit, "must be greater than 0")
	s.ServiceMetrics = strings.Fields(strings.Join(s.ServiceMetrics, " "))
	for _, pattern := range s.ServiceMetrics {
		require(p, servicePattern.MatchString(pattern), "service-metrics", pattern,
			"must be namespace/name, in which * stands for any part")
	}
}
