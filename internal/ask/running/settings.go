package running

import (
	"bytes"
	"fmt"

	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/config"
)

// Configuration reads the proxy's file, or without one its flags. Unlike
// Settings it validates nothing: checks are wanted most where Sluice would refuse
// the configuration.
func (p Proxy) Configuration() (*v1alpha1.KubeProxyConfiguration, error) {
	c := &v1alpha1.KubeProxyConfiguration{}
	path := p.Flag("config")
	if path == "" {
		c.ClusterCIDR, c.DetectLocal.BridgeInterface = p.Flag("cluster-cidr"), p.Flag("pod-bridge-interface")
		c.ClientConnection.Kubeconfig, c.Mode = p.Flag("kubeconfig"), v1alpha1.ProxyMode(p.Flag("proxy-mode"))
		return c, nil
	}
	data, err := p.readFile(path)
	if err != nil {
		return c, fmt.Errorf("read the proxy's configuration %s: %w", path, err)
	}
	decoded, _, err := config.Decode(bytes.NewReader(data))
	if err != nil {
		return c, fmt.Errorf("decode the proxy's configuration %s: %w", path, err)
	}
	return decoded, nil
}

// Settings returns what Sluice would make of the proxy's command line and file,
// with its own options from this process's environment.
func (p Proxy) Settings() (*config.Settings, error) {
	options := *p.options
	if options.ConfigFile != "" {
		file, err := p.open(options.ConfigFile)
		if err != nil {
			return nil, fmt.Errorf("read the proxy's configuration: %w", err)
		}
		defer file.Close()
		options.ConfigFile = fmt.Sprint("/proc/self/fd/", file.Fd())
	}
	return options.Load()
}
