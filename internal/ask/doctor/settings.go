package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// Overrides are what the operator says. Each that is set wins over the running
// proxy's setting.
type Overrides struct {
	Kubeconfig, NodeName string
	Backend              iptrestore.Backend
}

const autoBackend iptrestore.Backend = "auto"

func (o Overrides) validate() error {
	if !slices.Contains([]iptrestore.Backend{"", autoBackend, iptrestore.NFT, iptrestore.Legacy}, o.Backend) {
		return fmt.Errorf("--iptables-backend is %q: it must be nft, legacy or auto", o.Backend)
	}
	if o.Kubeconfig != "" {
		if _, err := running.OwnCredentials(o.Kubeconfig); err != nil {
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
	// nftables says that the proxy uses no iptables.
	nftables bool
	// status is that of a running Sluice, and else nil.
	status *report.Status
	// proxies names each that runs here.
	proxies []string
	// chosenBackend is empty if it is left to detection.
	chosenBackend iptrestore.Backend
	lockPath      string
	clusterCIDRs  []netip.Prefix
	podBridge     string
	restConfig    func() (*rest.Config, error)
}

// discoverSettings takes the settings of the running proxy, if there is one.
func discoverSettings(ctx context.Context, overrides Overrides) settings {
	s := settings{
		origin:     "flags and environment (no running proxy is visible)",
		lockPath:   iptrestore.LockPath(),
		restConfig: func() (*rest.Config, error) { return running.OwnCredentials("") },
	}
	if proxies := running.All(); len(proxies) > 0 {
		s.adopt(ctx, proxies[0])
		for _, proxy := range proxies {
			s.proxies = append(s.proxies, running.Describe(proxy.Proc))
		}
	}
	if overrides.Kubeconfig != "" {
		s.restConfig = func() (*rest.Config, error) { return running.OwnCredentials(overrides.Kubeconfig) }
	}
	if overrides.NodeName != "" {
		s.nodeName, s.nodeNameErr = overrides.NodeName, nil
	}
	if s.nodeName == "" && s.nodeNameErr == nil {
		s.nodeName, s.nodeNameErr = os.Hostname()
	}
	s.nodeName = strings.ToLower(strings.TrimSpace(s.nodeName))
	s.chosenBackend = cmp.Or(overrides.Backend, s.chosenBackend)
	if s.chosenBackend == autoBackend {
		s.chosenBackend = ""
	}
	return s
}

func (s *settings) adopt(ctx context.Context, proxy running.Proxy) {
	s.origin = running.Describe(proxy.Proc)
	s.chosenBackend = iptrestore.Backend(proxy.Option("iptables-backend"))
	s.lockPath = proxy.Path(cmp.Or(proxy.Getenv("XTABLES_LOCKFILE"), "/run/xtables.lock"))

	c, err := proxy.Configuration()
	s.nodeName = cmp.Or(proxy.Flag("hostname-override"), c.HostnameOverride)
	if s.nodeName == "" {
		s.nodeNameErr = err
	}
	s.mode = cmp.Or(string(c.Mode), plan.ModeIPTables)
	s.nftables = s.mode == plan.ModeNFTables
	if proxy.Socket != "" {
		if status, err := (&admin.Client{Socket: proxy.Socket}).Status(ctx); err == nil {
			s.status, s.nftables = &status, status.Dataplane == planes.NFTables
		}
	}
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
		if manifests := proxy.Option("manifests"); manifests != "" {
			return nil, fmt.Errorf("%w: the proxy reads its Services from %s", running.ErrNoCluster, manifests)
		}
		return proxy.Credentials(c.ClientConnection.Kubeconfig)
	}
}
