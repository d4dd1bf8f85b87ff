package proxier

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
)

// Config configures a Proxier. Fields that kube-proxy also has mean the same.
type Config struct {
	NodeName string
	// BindAddress, if it is a specific address, replaces the Node's address of
	// its family. That family must work; the default is IPv4.
	BindAddress netip.Addr
	// Backend is detected if empty.
	Backend iptrestore.Backend

	// DetectLocalMode is ClusterCIDR (the default), NodeCIDR, BridgeInterface
	// or InterfaceNamePrefix.
	DetectLocalMode        string
	ClusterCIDRs           []netip.Prefix
	PodBridgeInterface     string
	PodInterfaceNamePrefix string

	// NodePortAddresses has CIDRs and the keywords primary, localhost and all.
	// A family without an entry is served on all of its addresses.
	NodePortAddresses  []string
	LocalhostNodePorts bool
	NodePortHold       nodeport.Mode
	MasqueradeAll      bool
	// MasqueradeBit has no default here, since 0 is a bit. kube-proxy's is 14.
	MasqueradeBit     int
	IgnoreExternalIPs bool

	// SyncPeriod is the least time between full comparisons with the kernel. A
	// change that waits for twice as long fails Health. The default is 30 s.
	SyncPeriod time.Duration
	// MinSyncPeriod is the least gap between rewrites; withdrawals and repairs
	// do not wait for it. With 0, writes are paced by their cost alone.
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

// EventRecorder is client-go's events.EventRecorder, whose package would link
// every API group into the program.
type EventRecorder interface {
	Eventf(regarding, related runtime.Object, eventtype, reason, action, note string, args ...any)
}

// settings is a Config that has been checked and parsed.
type settings struct {
	Config
	podInterface    string
	nodePortCIDRs   []netip.Prefix
	nodePortPrimary bool
}

var (
	interfaceName = regexp.MustCompile(`^\w[\w.@-]{0,14}\+?$`)
	localhost     = netip.MustParseAddr("127.0.0.1")
)

func newSettings(c Config) (*settings, error) {
	s := &settings{Config: c}
	s.SyncPeriod = cmp.Or(c.SyncPeriod, 30*time.Second)
	s.NodePortHold = cmp.Or(c.NodePortHold, nodeport.AcceptClose)
	if c.MasqueradeBit < 0 || c.MasqueradeBit > 31 {
		return nil, fmt.Errorf("masquerade bit %d is not from 0 to 31", c.MasqueradeBit)
	}
	switch c.DetectLocalMode {
	case "", "ClusterCIDR", "NodeCIDR":
	case "BridgeInterface", "InterfaceNamePrefix":
		if s.podInterface = c.PodBridgeInterface; c.DetectLocalMode == "InterfaceNamePrefix" {
			s.podInterface = c.PodInterfaceNamePrefix + "+"
		}
		if !interfaceName.MatchString(s.podInterface) || len(s.podInterface) > 15 {
			return nil, fmt.Errorf("detect-local mode %s: %q is not the name of an interface", c.DetectLocalMode, s.podInterface)
		}
	default:
		return nil, fmt.Errorf("unknown detect-local mode %q", c.DetectLocalMode)
	}
	keywords := map[string][]string{"primary": nil, "localhost": {"127.0.0.0/8", "::1/128"}, "all": {"0.0.0.0/0", "::/0"}}
	for _, entry := range c.NodePortAddresses {
		texts, isKeyword := keywords[entry]
		if !isKeyword {
			texts = []string{entry}
		}
		for _, text := range texts {
			cidr, ok := model.ParsePrefix(text)
			if !ok {
				return nil, fmt.Errorf("NodePort address %q is not a CIDR, primary, localhost or all", entry)
			}
			s.nodePortCIDRs = append(s.nodePortCIDRs, cidr)
		}
	}
	s.nodePortPrimary = slices.Contains(c.NodePortAddresses, "primary")
	return s, nil
}

// surroundings is what one family's rules depend on, apart from the Services.
type surroundings struct {
	options   rules.Options
	viewpoint model.Viewpoint
	addresses []netip.Addr
	nodePorts rules.NodePortAddresses
}

// baseOptions returns the options that depend on the Config alone.
func (s *settings) baseOptions(family ipfamily.Family) rules.Options {
	cidrs := model.PrefixesOf(s.nodePortCIDRs, ipfamily.IPv4)
	coversLoopback := len(cidrs) == 0 && !s.nodePortPrimary || model.Covers(cidrs, localhost)
	return rules.Options{
		Family: family, MasqueradeAll: s.MasqueradeAll, MasqueradeBit: s.MasqueradeBit,
		LocalhostNodePorts: s.LocalhostNodePorts && family == ipfamily.IPv4 && coversLoopback,
		DropInvalid:        true,
		Spare:              s.Backend != iptrestore.Legacy, // On legacy a deletion is no quicker than a rewrite.
	}
}

// surround adds the Node, which may be nil, and the node's addresses to o.
func (s *settings) surround(o rules.Options, node *model.Node, addresses []netip.Addr) surroundings {
	if node == nil {
		node = &model.Node{}
	}
	podCIDRs := model.PrefixesOf(node.PodCIDRs, o.Family)
	o.NodeIP = first(model.AddrsOf(node.IPs, o.Family))
	if bind := s.BindAddress; bind.IsValid() && !bind.IsUnspecified() && ipfamily.Of(bind) == o.Family {
		o.NodeIP = bind
	}
	switch {
	case s.podInterface != "":
		o.Pods = rules.Detector{Interface: s.podInterface}
	case s.DetectLocalMode == "NodeCIDR":
		o.Pods = rules.Detector{Prefix: first(podCIDRs)}
	default:
		o.Pods = rules.Detector{Prefix: first(model.PrefixesOf(s.ClusterCIDRs, o.Family)).Masked()}
	}
	return surroundings{
		options:   o,
		viewpoint: model.Viewpoint{Family: o.Family, NodeName: s.NodeName, Zone: node.Zone, PodCIDRs: podCIDRs},
		addresses: addresses,
		nodePorts: s.nodePortAddresses(o, addresses),
	}
}

func (s *settings) nodePortAddresses(o rules.Options, addresses []netip.Addr) rules.NodePortAddresses {
	cidrs := slices.Clone(model.PrefixesOf(s.nodePortCIDRs, o.Family))
	if s.nodePortPrimary && o.NodeIP.IsValid() && !o.NodeIP.IsLoopback() {
		cidrs = append(cidrs, netip.PrefixFrom(o.NodeIP, o.NodeIP.BitLen()))
	}
	if len(cidrs) == 0 || slices.ContainsFunc(cidrs, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
		return rules.NodePortAddresses{All: true}
	}
	return rules.NodePortAddresses{Only: slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool {
		return !model.Covers(cidrs, a) || a.IsLoopback() && !o.LocalhostNodePorts
	})}
}

// resolve applies the Config to a Service. ejected may be nil.
func (s *settings) resolve(entry model.Entry, v model.Viewpoint, ejected model.Ejected) *model.Resolved {
	r := entry.Resolve(v, ejected)
	if r != nil && s.IgnoreExternalIPs {
		r.ExternalIPs = nil
	}
	return r
}

// first returns the zero value for an empty list.
func first[T netip.Addr | netip.Prefix](list []T) (value T) {
	if len(list) > 0 {
		value = list[0]
	}
	return value
}
