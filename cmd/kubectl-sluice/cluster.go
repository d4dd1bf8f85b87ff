package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"runtime"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
)

// cluster holds the flags that say which cluster to ask, and how.
type cluster struct {
	// connection has the flags that kubectl has too.
	connection *pflag.FlagSet
	config     clientcmd.ClientConfig
	options    fleet.Options
}

func addClusterFlags(flags *pflag.FlagSet) *cluster {
	rules, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	c := &cluster{
		connection: pflag.NewFlagSet("connection", pflag.ContinueOnError),
		config:     clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides),
		options:    fleet.DefaultOptions(),
	}
	c.connection.StringVar(&rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "The kubeconfig file to use")
	clientcmd.BindOverrideFlags(overrides, c.connection, clientcmd.RecommendedConfigOverrideFlags(""))
	c.connection.VisitAll(func(f *pflag.Flag) {
		f.Hidden = f.Name != clientcmd.RecommendedConfigPathFlag && f.Name != clientcmd.FlagContext &&
			f.Name != clientcmd.FlagNamespace
	})
	flags.AddFlagSet(c.connection)

	o := &c.options
	flags.StringVar(&o.ProxyNamespace, "proxy-namespace", "",
		"The namespace of the proxies' pods; by default any, or kube-system if you may not list all")
	flags.StringArrayVar(&o.ProxySelectors, "proxy-selector", o.ProxySelectors,
		"A label selector for the proxies' pods; can be repeated")
	flags.IntVar(&o.HealthPort, "health-port", o.HealthPort,
		"The proxies' health port, where the pod has no probe that names it")
	return c
}

// addFleetFlags is for the commands that ask many nodes.
func (c *cluster) addFleetFlags(cmd *cobra.Command) {
	flags, o := cmd.Flags(), &c.options
	flags.StringVarP(&o.NodeSelector, "selector", "l", "", "Ask only the nodes that match this label selector")
	flags.IntVar(&o.Parallel, "parallel", o.Parallel, "The most nodes to ask at once")
	flags.DurationVar(&o.NodeTimeout, "node-timeout", o.NodeTimeout, "How long one node may take to answer")
}

// connect checks the flags. It makes no request.
func (c *cluster) connect() (*fleet.Client, error) {
	o := c.options
	if err := cmp.Or(cli.Positive("parallel", o.Parallel), cli.Positive("node-timeout", o.NodeTimeout)); err != nil {
		return nil, err
	} else if o.HealthPort < 1 || o.HealthPort > math.MaxUint16 {
		return nil, fmt.Errorf("--health-port is %d: that is no port", o.HealthPort)
	}
	if _, err := labels.Parse(o.NodeSelector); err != nil {
		return nil, fmt.Errorf("--selector: %w", err)
	}
	for _, text := range o.ProxySelectors {
		if selector, err := labels.Parse(text); err != nil {
			return nil, fmt.Errorf("--proxy-selector: %w", err)
		} else if selector.Empty() {
			return nil, errors.New("--proxy-selector is empty: it would take every pod for a proxy")
		}
	}
	config, err := c.config.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured: set KUBECONFIG, or give --kubeconfig")
	} else if err != nil {
		return nil, err
	}
	config.UserAgent = fmt.Sprintf("kubectl-sluice/%s (%s/%s)", cli.Version(version), runtime.GOOS, runtime.GOARCH)
	o.Exec = c.capture
	return fleet.New(config, o)
}

// namespace is that of -n, or else of the current context.
func (c *cluster) namespace() (string, error) {
	namespace, _, err := c.config.Namespace()
	return namespace, err
}

// kubectlFlags returns the connection flags that were given, for another kubectl.
func (c *cluster) kubectlFlags() (args []string) {
	c.connection.VisitAll(func(f *pflag.Flag) {
		if !f.Changed || f.Name == clientcmd.FlagNamespace {
			return
		}
		values := []string{f.Value.String()}
		if list, ok := f.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			args = append(args, "--"+f.Name+"="+value)
		}
	})
	return args
}
