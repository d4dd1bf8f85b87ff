// Package config turns kube-proxy's flags and configuration file, and Sluice's
// own flags and environment variables, into validated settings. Defaults and
// precedence are kube-proxy's.
package config

//go:generate go test -run TestReferenceIsCurrent . -update

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // --logging-format=json
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/pkg/proxier"
)

// The groups of flags, in the order of --help.
const (
	groupActions  = "action"
	groupRules    = "rule"
	groupOwn      = "sluice"
	groupAPI      = "API server"
	groupDaemon   = "daemon"
	groupKernel   = "kernel"
	groupLogging  = "logging"
	groupNoEffect = "compatibility"
)

// Own holds the options that kube-proxy does not have. Most are fields of the
// proxier's Config, to which Load adds kube-proxy's.
type Own struct {
	proxier.Config
	Manifests      string
	AdminSocket    string
	ProbeEndpoints bool
	neverHold      string

	ServiceMetrics      []string
	ServiceMetricsLimit int
}

// Options holds what the command line says. Load makes Settings of it.
type Options struct {
	ConfigFile    string
	WriteConfigTo string
	Cleanup       bool
	InitOnly      bool

	config      v1alpha1.KubeProxyConfiguration
	own         Own
	master      string
	healthzPort int32
	metricsPort int32
	groups      cliflag.NamedFlagSets
}

// NewOptions returns the defaults.
func NewOptions() *Options {
	o := &Options{}
	applyDefaults(&o.config)
	o.defineActions(o.groups.FlagSet(groupActions))
	o.defineRules(o.groups.FlagSet(groupRules))
	o.defineOwn(o.groups.FlagSet(groupOwn))
	o.defineAPI(o.groups.FlagSet(groupAPI))
	o.defineDaemon(o.groups.FlagSet(groupDaemon))
	o.defineKernel(o.groups.FlagSet(groupKernel))
	logsapi.AddFlags(&o.config.Logging, o.groups.FlagSet(groupLogging))
	o.defineNoEffect(o.groups.FlagSet(groupNoEffect))
	return o
}

// AddFlags adds every flag of the daemon to fs.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	for _, name := range o.groups.Order {
		fs.AddFlagSet(o.groups.FlagSets[name])
	}
}

// AddRuleFlags adds only --config and the flags that decide which rules are
// written, and those named in extra, for commands that work without the daemon.
func (o *Options) AddRuleFlags(fs *pflag.FlagSet, extra ...string) {
	fs.AddFlagSet(o.groups.FlagSets[groupRules])
	for _, name := range extra {
		fs.AddFlag(o.flag(name))
	}
}

// Groups returns the flags by topic, for help texts.
func (o *Options) Groups() cliflag.NamedFlagSets { return o.groups }

func (o *Options) flag(name string) *pflag.Flag {
	for _, fs := range o.groups.FlagSets {
		if f := fs.Lookup(name); f != nil {
			return f
		}
	}
	panic("no flag --" + name)
}

// environmentName is the variable that stands in for one of Sluice's own flags.
func environmentName(flag string) string {
	return "SLUICE_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

func (o *Options) defineActions(fs *pflag.FlagSet) {
	fs.BoolVar(&o.Cleanup, "cleanup", false,
		"Remove the Service rules of every mode and data plane, or only those in the backend that --iptables-backend "+
			"names, then exit.")
	fs.BoolVar(&o.InitOnly, "init-only", false, "Set the sysctls, which needs a privileged container, then exit.")
	fs.StringVar(&o.WriteConfigTo, "write-config-to", "",
		"Write the settings in force to this file as a KubeProxyConfiguration, then exit.")
}

func (o *Options) defineRules(fs *pflag.FlagSet) {
	c := &o.config
	fs.StringVar(&o.ConfigFile, "config", "",
		"A KubeProxyConfiguration file. "+
			"It replaces every flag that has a key in it, except --hostname-override and the logging flags.")
	fs.StringVar((*string)(&c.Mode), "proxy-mode", "",
		"kube-proxy's mode to stand in for: iptables (if unset), nftables or ipvs.")
	fs.StringVar(&c.IPVS.Scheduler, "ipvs-scheduler", "",
		"In the ipvs mode: sh and mh mean source-hash; lc, wlc, sed and nq least-connection; all else round-robin.")
	fs.StringVar(&c.HostnameOverride, "hostname-override", "",
		"The name of this machine's Node, if that is not its host name.")
	fs.StringVar(&c.BindAddress, "bind-address", c.BindAddress,
		"Use this as the node's primary IP in place of the Node's. Nothing binds to it.")
	fs.StringVar(&c.ClusterCIDR, "cluster-cidr", "",
		"The pods' CIDR, or an IPv4 and an IPv6 one with a comma between. "+
			"Used by the ClusterCIDR mode of --detect-local-mode.")
	fs.StringVar((*string)(&c.DetectLocalMode), "detect-local-mode", "",
		"How to tell that a pod sent a packet: "+
			"ClusterCIDR (if unset), NodeCIDR, BridgeInterface or InterfaceNamePrefix.")
	fs.StringVar(&c.DetectLocal.BridgeInterface, "pod-bridge-interface", "",
		"The pods' bridge, for the BridgeInterface mode.")
	fs.StringVar(&c.DetectLocal.InterfaceNamePrefix, "pod-interface-name-prefix", "",
		"How the names of the pods' interfaces begin, for the InterfaceNamePrefix mode.")
	fs.StringSliceVar(&c.NodePortAddresses, "nodeport-addresses", nil,
		"The local addresses that serve NodePorts: CIDRs, primary (the Node's IPs), localhost or all. "+
			"Unset means all, but primary in the nftables mode.")
	fs.BoolVar(&c.IPTables.MasqueradeAll, "masquerade-all", false, "Masquerade all traffic to ClusterIPs.")
	fs.Int32Var(c.IPTables.MasqueradeBit, "iptables-masquerade-bit", *c.IPTables.MasqueradeBit,
		"The bit of the packet mark, 0 to 31, that asks for masquerading.")
	fs.BoolVar(c.IPTables.LocalhostNodePorts, "iptables-localhost-nodeports", *c.IPTables.LocalhostNodePorts,
		"In the iptables mode, serve NodePorts on 127.0.0.0/8 too. This sets the route_localnet sysctl.")
	fs.Var(cliflag.NewMapStringBool(&c.FeatureGates), "feature-gates",
		"Name=true|false pairs. Gates that mean nothing to Sluice get a warning.")
}

func (o *Options) defineOwn(fs *pflag.FlagSet) {
	own, defaults := &o.own, proxier.DefaultConfig("")
	fs.StringVar(&own.Manifests, "manifests", "",
		"Read Services, EndpointSlices and the Node from this file or folder, and follow it, in place of an "+
			"API server.")
	fs.StringVar(&own.Dataplane, "dataplane", auto,
		"What carries the rules: iptables, nftables, or auto for the one that suits the mode and the node.")
	fs.BoolVar(&own.WaitForOtherProxy, "wait-for-other-proxy", defaults.WaitForOtherProxy,
		"At the start, write nothing while kube-proxy or another Sluice is at work on the node.")
	fs.BoolVar(&own.RetireLeftovers, "retire-leftovers", defaults.RetireLeftovers,
		"Once Sluice's rules are in, remove the Service rules of other modes, data planes and backends, and "+
			"drain IPVS.")
	fs.DurationVar(&own.IPVSDrainLimit, "ipvs-drain-limit", defaults.IPVSDrainLimit,
		"How long IPVS may go on carrying the connections that were open when Sluice took over.")
	fs.StringVar((*string)(&own.Backend), "iptables-backend", auto,
		"The iptables backend: nft, legacy, or auto for the one that the kubelet uses.")
	fs.StringVar((*string)(&own.NodePortHold), "nodeport-hold", string(defaults.NodePortHold),
		"How to keep other programs off NodePorts: "+
			"accept-close (listen, and close what arrives), reserve (only bind) or off.")
	fs.StringVar(&own.neverHold, "nodeport-never-hold", "",
		"NodePorts to serve without holding them, such as 30080,31000-31099.")
	fs.BoolVar(&own.Failover, "failover", true,
		"Stop using endpoints that fail their clients while the API still calls them ready, until they answer again.")
	fs.BoolVar(&own.ProbeEndpoints, "probe-endpoints", true,
		"Probe the endpoints of default/kubernetes and of --probe-services over TCP, and leave out the dead ones.")
	fs.StringSliceVar(&own.ProbeServices, "probe-services", nil, "More Services to probe, as namespace/name.")
	fs.DurationVar(&own.ProbeInterval, "probe-interval", probe.DefaultInterval,
		"The mean time between two probes of a healthy endpoint.")
	fs.IntVar(&own.ProbeLimit, "probe-limit", probe.DefaultLimit, "The most endpoints to probe.")
	fs.StringSliceVar(&own.ServiceMetrics, "service-metrics", nil,
		"Services whose connections get metrics, as namespace/name. A * stands for any part of either, so */* is all.")
	fs.IntVar(&own.ServiceMetricsLimit, "service-metrics-limit", 100,
		"The most Services that get series of their own. The others share one.")
	fs.StringVar(&own.AdminSocket, "admin-socket", admin.DefaultSocket,
		"The Unix socket on which the daemon answers status and explain. Empty turns it off.")
	fs.VisitAll(func(f *pflag.Flag) { f.Usage += fmt.Sprintf(" [$%s]", environmentName(f.Name)) })
}

func (o *Options) defineAPI(fs *pflag.FlagSet) {
	c := &o.config.ClientConnection
	fs.StringVar(&c.Kubeconfig, "kubeconfig", "",
		"A kubeconfig file. With neither this nor --master, the pod's service account is used.")
	fs.StringVar(&o.master, "master", "", "The API server's URL, in place of the kubeconfig's.")
	fs.StringVar(&c.ContentType, "kube-api-content-type", c.ContentType, "The encoding of requests to the API server.")
	fs.Float32Var(&c.QPS, "kube-api-qps", c.QPS, "The most requests a second to the API server.")
	fs.Int32Var(&c.Burst, "kube-api-burst", c.Burst, "The most requests in a burst to the API server.")
}

func (o *Options) defineDaemon(fs *pflag.FlagSet) {
	c := &o.config
	fs.DurationVar(&c.IPTables.SyncPeriod.Duration, "iptables-sync-period", c.IPTables.SyncPeriod.Duration,
		"The least time between two full comparisons with the kernel. "+
			"Health checks fail once a change has waited for twice this long.")
	fs.DurationVar(&c.IPTables.MinSyncPeriod.Duration, "iptables-min-sync-period", 0,
		"The least time between two rewrites of rules. With 0, the pause follows the cost of the last write.")
	fs.DurationVar(&c.IPVS.SyncPeriod.Duration, "ipvs-sync-period", c.IPVS.SyncPeriod.Duration,
		"In the ipvs mode, takes the place of --iptables-sync-period.")
	fs.DurationVar(&c.IPVS.MinSyncPeriod.Duration, "ipvs-min-sync-period", 0,
		"In the ipvs mode, takes the place of --iptables-min-sync-period.")
	fs.StringSliceVar(&c.IPVS.ExcludeCIDRs, "ipvs-exclude-cidrs", nil,
		"IPVS's virtual services at these addresses are never drained or removed.")
	fs.StringVar(&c.HealthzBindAddress, "healthz-bind-address", c.HealthzBindAddress,
		"The IP and port of /healthz, /livez and /readyz.")
	fs.StringVar(&c.MetricsBindAddress, "metrics-bind-address", c.MetricsBindAddress,
		"The IP and port of /metrics, /configz and /proxyMode.")
	fs.BoolVar(&c.BindAddressHardFail, "bind-address-hard-fail", false,
		"Exit if one of those two addresses cannot be bound, rather than keep trying.")
	fs.BoolVar(&c.EnableProfiling, "profiling", false, "Serve /debug/pprof and /debug/flags/v on the metrics address.")
	fs.Int32Var(&o.healthzPort, "healthz-port", defaultHealthzPort,
		"Deprecated. The port for a --healthz-bind-address that has none; 0 turns that server off.")
	fs.Int32Var(&o.metricsPort, "metrics-port", defaultMetricsPort,
		"Deprecated. The port for a --metrics-bind-address that has none; 0 turns that server off.")
	fs.Lookup("healthz-port").Hidden, fs.Lookup("metrics-port").Hidden = true, true
}

func (o *Options) defineKernel(fs *pflag.FlagSet) {
	c := &o.config.Conntrack
	fs.Int32Var(c.MaxPerCore, "conntrack-max-per-core", *c.MaxPerCore,
		"Raise the limit of tracked connections to this many per CPU. "+
			"0 leaves the limit alone and ignores --conntrack-min.")
	fs.Int32Var(c.Min, "conntrack-min", *c.Min, "Raise the limit of tracked connections to at least this.")
	fs.DurationVar(&c.TCPEstablishedTimeout.Duration, "conntrack-tcp-timeout-established",
		c.TCPEstablishedTimeout.Duration, "How long an idle TCP connection is tracked. 0 leaves it alone.")
	fs.DurationVar(&c.TCPCloseWaitTimeout.Duration, "conntrack-tcp-timeout-close-wait", c.TCPCloseWaitTimeout.Duration,
		"How long a TCP connection in CLOSE_WAIT is tracked. 0 leaves it alone.")
	fs.DurationVar(&c.UDPTimeout.Duration, "conntrack-udp-timeout", 0,
		"How long an unanswered UDP flow is tracked. 0 leaves it alone.")
	fs.DurationVar(&c.UDPStreamTimeout.Duration, "conntrack-udp-timeout-stream", 0,
		"How long an idle, answered UDP flow is tracked. 0 leaves it alone.")
	fs.BoolVar(&c.TCPBeLiberal, "conntrack-tcp-be-liberal", false,
		"Set nf_conntrack_tcp_be_liberal, so that TCP packets outside the window are not invalid.")
	fs.Int32Var(o.config.OOMScoreAdj, "oom-score-adj", *o.config.OOMScoreAdj,
		"The process's OOM score adjustment, -1000 to 1000.")
}

func (o *Options) defineNoEffect(fs *pflag.FlagSet) {
	const usage = "Accepted for kube-proxy's sake; no effect."
	c := &o.config
	fs.DurationVar(&c.ConfigSyncPeriod.Duration, "config-sync-period", c.ConfigSyncPeriod.Duration, usage)
	fs.StringVar(&c.ShowHiddenMetricsForVersion, "show-hidden-metrics-for-version", "", usage)
	fs.String("boot-id-file", "/proc/sys/kernel/random/boot_id", usage)
	fs.String("machine-id-file", "/etc/machine-id,/var/lib/dbus/machine-id", usage)
	fs.BoolVar(&c.IPVS.StrictARP, "ipvs-strict-arp", false, "In the ipvs mode, answer no ARP for Services' addresses.")
	fs.DurationVar(&c.IPVS.TCPTimeout.Duration, "ipvs-tcp-timeout", 0, usage)
	fs.DurationVar(&c.IPVS.TCPFinTimeout.Duration, "ipvs-tcpfin-timeout", 0, usage)
	fs.DurationVar(&c.IPVS.UDPTimeout.Duration, "ipvs-udp-timeout", 0, usage)
}
