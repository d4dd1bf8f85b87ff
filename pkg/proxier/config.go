package proxier

import (
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
)

// Config configures a Proxier; start from DefaultConfig. Fields that kube-proxy also has mean the same.
type Config struct {
	NodeName string
	// BindAddress, if it is a specific address, replaces the Node's address of
	// its family. That family must work; the default is IPv4.
	BindAddress netip.Addr
	// Backend is that of iptables. It is detected if empty.
	Backend iptrestore.Backend
	// Mode is the mode of kube-proxy to stand in for: iptables, nftables or ipvs.
	// Empty is iptables, but allows nftables on a node that has nothing else. It
	// does not change the other fields' defaults.
	Mode string
	// Dataplane is iptables or nftables. If empty, it follows Mode and Scheduler.
	Dataplane string
	// Scheduler is random (the default), round-robin or source-hash, for Services
	// without the annotation sluice/scheduler.
	Scheduler string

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

	// DetectLocalMode is ClusterCIDR (the default), NodeCIDR, BridgeInterface
	// or InterfaceNamePrefix.
	DetectLocalMode        string
	ClusterCIDRs           []netip.Prefix
	PodBridgeInterface     string
	PodInterfaceNamePrefix string

	// NodePortAddresses has CIDRs and the keywords primary, localhost and all.
	// A family without an entry is served on all of its addresses. primary is an
	// entry of both families, and stands for the address that the Node last listed.
	NodePortAddresses  []string
	LocalhostNodePorts bool
	NodePortHold       nodeport.Mode
	// NeverHold lists the NodePorts that are served, but not held.
	NeverHold     nodeport.Ranges
	MasqueradeAll bool
	// MasqueradeBit 0 is a bit like any other. DefaultConfig has kube-proxy's, 14.
	MasqueradeBit     int
	IgnoreExternalIPs bool

	// SyncPeriod is the least time between full comparisons with the kernel. A
	// change that waits for twice as long fails Health. The default is 30 s.
	SyncPeriod time.Duration
	// MinSyncPeriod is the least gap between writes; repairs and the removal of an
	// endpoint do not wait for it. With 0, writes are paced by their cost alone.
	MinSyncPeriod time.Duration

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
		NodeName: nodeName, DetectLocalMode: "ClusterCIDR", LocalhostNodePorts: true, MasqueradeBit: 14,
		NodePortHold: nodeport.AcceptClose, SyncPeriod: 30 * time.Second,
		WaitForOtherProxy: true, RetireLeftovers: true, IPVSDrainLimit: DefaultIPVSDrainLimit,
	}
}

// EventRecorder is client-go's events.EventRecorder, whose package would link
// every API group into the program.
type EventRecorder interface {
	Eventf(regarding, related runtime.Object, eventtype, reason, action, note string, args ...any)
}
