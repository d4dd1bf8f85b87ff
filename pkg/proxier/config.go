package proxier

import (
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/serving"
)

// Config configures a Proxier; start from DefaultConfig. Fields that kube-proxy also has mean the same.
type Config struct {
	serving.Options

	// Backend is that of iptables. It is detected if empty.
	Backend iptrestore.Backend
	// Dataplane is iptables or nftables. If empty, it follows Mode.
	Dataplane string

	// WaitForOtherProxy makes Run write nothing while kube-proxy or another Sluice
	// is at work on the node. MetricsAddress is where to ask for that kube-proxy,
	// besides its default.
	WaitForOtherProxy bool
	MetricsAddress    string
	// RetireLeftovers removes the Service rules of other modes, data planes and
	// backends once this proxy's are in. IPVS keeps its open connections for up to
	// IPVSDrainLimit, and its virtual services in IPVSExcludeCIDRs for good.
	RetireLeftovers  bool
	IPVSDrainLimit   time.Duration
	IPVSExcludeCIDRs []netip.Prefix

	NodePortHold nodeport.Mode
	// NeverHold lists the NodePorts that are served, but not held.
	NeverHold nodeport.Ranges

	// SyncPeriod is the least time between full comparisons with the kernel. A
	// change that waits for twice as long fails Health. The default is 30 s.
	SyncPeriod time.Duration
	// MinSyncPeriod is the least gap between writes; repairs and the removal of an
	// endpoint do not wait for it. With 0, writes are paced by their cost alone.
	MinSyncPeriod time.Duration

	// Failover takes endpoints out of use that fail their clients, and resets
	// connections that hang on an endpoint that has left.
	Failover bool
	// ProbeServices lists, as namespace/name, the Services whose TCP endpoints
	// are probed. ProbeInterval and ProbeLimit have defaults.
	ProbeServices []string
	ProbeInterval time.Duration
	ProbeLimit    int

	// Registry and Recorder may be nil.
	Registry metrics.KubeRegistry
	Recorder EventRecorder
}

// DefaultConfig returns a Config with kube-proxy's defaults. Only MinSyncPeriod
// differs: it is 0, since writes are paced by their cost.
func DefaultConfig(nodeName string) Config {
	return Config{
		Options: serving.Options{
			NodeName: nodeName, DetectLocalMode: "ClusterCIDR", LocalhostNodePorts: true, MasqueradeBit: 14,
		},
		NodePortHold: nodeport.AcceptClose, SyncPeriod: 30 * time.Second,
		WaitForOtherProxy: true, RetireLeftovers: true, IPVSDrainLimit: 24 * time.Hour, Failover: true,
	}
}

// EventRecorder is client-go's events.EventRecorder, whose package would link
// every API group into the program.
type EventRecorder interface {
	Eventf(regarding, related runtime.Object, eventtype, reason, action, note string, args ...any)
}
