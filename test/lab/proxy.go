package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Where a proxy serves by default, seen from its node.
const (
	HealthURL  = "http://127.0.0.1:10256"
	MetricsURL = "http://127.0.0.1:10249"
)

// NoClusterCIDR is a flag that takes back the default ClusterCIDR.
const NoClusterCIDR = "--cluster-cidr="

// ProxyOptions says which proxy to run, and how.
type ProxyOptions struct {
	// Binary is Sluice or upstream's kube-proxy.
	Binary string
	// Backend is left to detection (upstream: nft) if empty. NFTables is Sluice's
	// data plane, in whatever mode; upstream needs --proxy-mode beside it.
	Backend Backend
	// Kubeconfig may be empty, for --manifests or --cleanup.
	Kubeconfig string
	// Flags follow, and so override, the defaults: the node's name, ClusterCIDR,
	// and no change to the OOM score.
	Flags []string
	// Env has additional NAME=value pairs.
	Env []string
	// PathFirst is a folder to search before PATH, for wrappers that inject faults.
	PathFirst string
	// Intercept sees each transaction on the nftables table before the kernel does.
	Intercept func(*Transaction)
	// Launcher is a command that execs the proxy, such as prlimit with its flags.
	Launcher []string
}

// Proxy is a proxy process on a node.
type Proxy struct {
	*Process
	Node     *Node
	Options  ProxyOptions
	IsSluice bool
}

// StartProxy starts a proxy, which ends with the cluster at the latest. It never
// lets one size the conntrack table, which the whole machine shares.
func (n *Node) StartProxy(options ProxyOptions) (*Proxy, error) {
	if err := checkConfigFile(options.Flags); err != nil {
		return nil, err
	}
	tools, err := n.PlainTools(cmp.Or(options.Backend, NFT))
	if err != nil {
		return nil, err
	}
	args := slices.Concat(n.launcher, options.Launcher,
		[]string{options.Binary, "--hostname-override=" + n.Name, "--cluster-cidr=" + ClusterCIDR, "--oom-score-adj=0"},
		options.Flags, []string{"--conntrack-max-per-core=0"})
	if slices.Contains(options.Flags, NoClusterCIDR) { // Upstream refuses an empty value.
		args = slices.DeleteFunc(args, func(arg string) bool { return strings.HasPrefix(arg, NoClusterCIDR) })
	}
	if options.Kubeconfig != "" {
		args = append(args, "--kubeconfig="+options.Kubeconfig)
	}
	cmd := n.Command(args[0], args[1:]...)
	cmd.Env = append(cmd.Env, "PATH="+strings.TrimPrefix(options.PathFirst+":"+tools+":"+os.Getenv("PATH"), ":"))
	switch options.Backend {
	case NFTables:
		cmd.Env = append(cmd.Env, "SLUICE_DATAPLANE=nftables")
	case NFT, Legacy:
		cmd.Env = append(cmd.Env, "SLUICE_IPTABLES_BACKEND="+string(options.Backend))
	}
	cmd.Env = append(cmd.Env, options.Env...)
	var process *Process
	if options.Intercept != nil {
		process, err = n.startIntercepted(cmd, n.Dir, options.Intercept)
	} else {
		process, err = n.Start(cmd, n.Dir)
	}
	if err != nil {
		return nil, err
	}
	n.cluster.OnClose(process.Kill)
	return &Proxy{process, n, options, IsSluice(options.Binary)}, nil
}

var conntrackLeftAlone = regexp.MustCompile(`maxPerCore"?: *0\b`)

// checkConfigFile covers --config, which makes a proxy drop its other flags.
func checkConfigFile(flags []string) error {
	for _, flag := range flags {
		if flag == "--config" {
			return errors.New("write --config=FILE as one argument")
		}
		if path, ok := strings.CutPrefix(flag, "--config="); ok {
			data, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			if !conntrackLeftAlone.Match(data) {
				return fmt.Errorf("%s must set conntrack.maxPerCore to 0", path)
			}
		}
	}
	return nil
}

// WaitReady waits until the proxy's first full state is in the kernel.
func (p *Proxy) WaitReady(ctx context.Context, limit time.Duration) error {
	if p.IsSluice {
		return p.await(ctx, limit, func() error { return p.Node.ExpectStatus(HealthURL+"/readyz", http.StatusOK) })
	}
	return p.await(ctx, limit, func() error {
		metrics, err := p.Metrics()
		if err != nil {
			return err
		}
		const lastSync = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
		if series := metrics[lastSync].GetMetric(); len(series) == 1 && len(series[0].GetLabel()) == 0 {
			// Older releases do not say which family has been written.
			if metrics.Sum("kubeproxy_sync_proxy_rules_duration_seconds") < float64(len(Families)) {
				return errors.New("fewer syncs than IP families")
			}
			return nil
		}
		for _, family := range Families {
			if metrics.Sum(lastSync, "ip_family="+string(family)) == 0 {
				return fmt.Errorf("no %s sync yet", family)
			}
		}
		return nil
	})
}
