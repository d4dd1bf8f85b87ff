package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/daemon/config"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Overrides are what the operator says. Each that is set wins over the running
// proxy's setting.
type Overrides struct {
	Kubeconfig, NodeName string
	Backend              iptrestore.Backend
}

const autoBackend iptrestore.Backend = "auto"

// Two of kube-proxy's modes.
const (
	modeIPTables = "iptables"
	modeNFTables = "nftables"
)

func (o Overrides) validate() error {
	if !slices.Contains([]iptrestore.Backend{"", autoBackend, iptrestore.NFT, iptrestore.Legacy}, o.Backend) {
		return fmt.Errorf("--iptables-backend is %q: it must be nft, legacy or auto", o.Backend)
	}
	if o.Kubeconfig != "" {
		if _, err := ownCredentials(o.Kubeconfig); err != nil {
			return fmt.Errorf("--kubeconfig: %w", err)
		}
	}
	return nil
}

// settings are the few of a proxy's settings that the checks depend on.
type settings struct {
	origin   string
	nodeName string
	// nodeNameErr says why the name that the proxy goes by is unknown.
	nodeNameErr error
	// mode is empty if no proxy runs.
	mode string
	// chosenBackend is empty if it is left to detection.
	chosenBackend iptrestore.Backend
	lockPath      string
	clusterCIDRs  []netip.Prefix
	podBridge     string
	restConfig    func() (*rest.Config, error)
}

// discoverSettings takes the settings of the running proxy, if there is one.
func discoverSettings(overrides Overrides) settings {
	s := settings{
		origin:     "flags and environment (no running proxy is visible)",
		lockPath:   iptrestore.LockPath(),
		restConfig: func() (*rest.Config, error) { return ownCredentials("") },
	}
	if proxy, ok := findProxy(); ok {
		s.adopt(proxy)
	}
	if overrides.Kubeconfig != "" {
		s.restConfig = func() (*rest.Config, error) { return ownCredentials(overrides.Kubeconfig) }
	}
	if overrides.NodeName != "" {
		s.nodeName, s.nodeNameErr = overrides.NodeName, nil
	}
	if s.nodeName == "" && s.nodeNameErr == nil {
		s.nodeName, s.nodeNameErr = os.Hostname()
	}
	s.nodeName = strings.ToLower(strings.TrimSpace(s.nodeName))
	if s.chosenBackend = cmp.Or(overrides.Backend, s.chosenBackend); s.chosenBackend == autoBackend {
		s.chosenBackend = ""
	}
	return s
}

func (s *settings) adopt(proxy proxyProcess) {
	s.origin = describeProcess(proxy.Proc)
	s.chosenBackend = iptrestore.Backend(proxy.option("iptables-backend", "SLUICE_IPTABLES_BACKEND"))
	s.lockPath = proxy.absolute(cmp.Or(proxy.getenv("XTABLES_LOCKFILE"), "/run/xtables.lock"))
	if !proxy.sharesFiles() {
		s.lockPath = proxy.procPath("root") + s.lockPath
	}

	c, err := proxy.configuration()
	s.nodeName = cmp.Or(proxy.flag("hostname-override"), c.HostnameOverride)
	if s.nodeName == "" {
		s.nodeNameErr = err
	}
	s.mode = cmp.Or(string(c.Mode), modeIPTables)
	s.podBridge = c.DetectLocal.BridgeInterface
	for text := range strings.SplitSeq(c.ClusterCIDR, ",") {
		if cidr, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
			s.clusterCIDRs = append(s.clusterCIDRs, cidr)
		}
	}
	s.restConfig = func() (*rest.Config, error) {
		if err != nil {
			return nil, err
		}
		if manifests := proxy.option("manifests", "SLUICE_MANIFESTS"); manifests != "" {
			return nil, fmt.Errorf("%w: the proxy reads its Services from %s", errNoCluster, manifests)
		}
		return proxy.credentials(c.ClientConnection.Kubeconfig)
	}
}

// configuration reads the proxy's file, or without one its flags. Unlike the
// daemon's loader it validates nothing: the proxy may be a kube-proxy in a mode
// that Sluice refuses, and the checks are wanted most before replacing that.
func (p proxyProcess) configuration() (*v1alpha1.KubeProxyConfiguration, error) {
	c := &v1alpha1.KubeProxyConfiguration{}
	path := p.flag("config")
	if path == "" {
		c.ClusterCIDR, c.DetectLocal.BridgeInterface = p.flag("cluster-cidr"), p.flag("pod-bridge-interface")
		c.ClientConnection.Kubeconfig, c.Mode = p.flag("kubeconfig"), v1alpha1.ProxyMode(p.flag("proxy-mode"))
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
