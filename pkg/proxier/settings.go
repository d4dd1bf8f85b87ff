package proxier

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// settings is a Config that has been checked and parsed.
type settings struct {
	Config
	mode            string // never empty
	scheduling      model.Scheduling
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
	defaults := DefaultConfig(c.NodeName)
	s.SyncPeriod, s.NodePortHold = cmp.Or(c.SyncPeriod, defaults.SyncPeriod), cmp.Or(c.NodePortHold, defaults.NodePortHold)
	s.IPVSDrainLimit = cmp.Or(c.IPVSDrainLimit, defaults.IPVSDrainLimit)
	if err := s.parseMode(); err != nil {
		return nil, err
	}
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

func (s *settings) parseMode() error {
	var known bool
	s.mode = cmp.Or(s.Mode, plan.ModeIPTables)
	s.scheduling.Default, known = model.ParseScheduler(cmp.Or(s.Scheduler, model.Random.String()))
	switch {
	case !slices.Contains(plan.Modes, s.mode):
		return fmt.Errorf("unknown mode %q", s.Mode)
	case !slices.Contains([]string{"", planes.IPTables, planes.NFTables}, s.Dataplane):
		return fmt.Errorf("unknown data plane %q", s.Dataplane)
	case !known:
		return fmt.Errorf("unknown scheduler %q", s.Scheduler)
	}
	return nil
}

func (s *settings) choice() planes.Choice {
	return planes.Choice{Mode: s.Mode, Dataplane: s.Dataplane, Backend: s.Backend, Scheduler: s.scheduling.Default}
}

// policy returns the part of a family's plan.Policy that depends on the Config alone.
func (s *settings) policy(family ipfamily.Family) plan.Policy {
	cidrs := model.PrefixesOf(s.nodePortCIDRs, ipfamily.IPv4)
	coversLoopback := len(cidrs) == 0 && !s.nodePortPrimary || model.Covers(cidrs, localhost)
	return plan.Policy{
		Family: family, Mode: s.mode, MasqueradeAll: s.MasqueradeAll, MasqueradeBit: s.MasqueradeBit,
		LocalhostNodePorts: s.LocalhostNodePorts && family == ipfamily.IPv4 && coversLoopback,
	}
}

// node adds the Node object, which may be nil, and the node's addresses to the policy.
func (s *settings) node(family ipfamily.Family, object *model.Node, addresses []netip.Addr) plan.Node {
	n := plan.Node{Policy: s.policy(family), Addresses: addresses}
	object = cmp.Or(object, &model.Node{})
	n.Viewpoint = model.Viewpoint{Family: family, NodeName: s.NodeName, Zone: object.Zone}
	n.NodeIP = first(model.AddrsOf(object.IPs, family))
	if bind := s.BindAddress; bind.IsValid() && !bind.IsUnspecified() && ipfamily.Of(bind) == family {
		n.NodeIP = bind
	}
	switch {
	case s.podInterface != "":
		n.Pods.Interface = s.podInterface
	case s.DetectLocalMode == "NodeCIDR":
		n.Pods.Prefix = first(model.PrefixesOf(object.PodCIDRs, family))
	default:
		n.Pods.Prefix = first(model.PrefixesOf(s.ClusterCIDRs, family)).Masked()
	}
	n.NodePorts = s.nodePortAddresses(n.Policy, addresses)
	return n
}

func (s *settings) nodePortAddresses(p plan.Policy, addresses []netip.Addr) plan.NodePortAddresses {
	cidrs := slices.Clone(model.PrefixesOf(s.nodePortCIDRs, p.Family))
	if s.nodePortPrimary && p.NodeIP.IsValid() && !p.NodeIP.IsLoopback() {
		cidrs = append(cidrs, netip.PrefixFrom(p.NodeIP, p.NodeIP.BitLen()))
	}
	if len(cidrs) == 0 || slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Bits() == 0 }) {
		return plan.NodePortAddresses{All: true}
	}
	return plan.NodePortAddresses{Only: slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool {
		return !model.Covers(cidrs, a) || a.IsLoopback() && !p.LocalhostNodePorts
	})}
}

// resolve applies the Config to a Service. ejected may be nil.
func (s *settings) resolve(entry model.Entry, v model.Viewpoint, ejected model.Ejected) *model.Resolved {
	r := entry.Resolve(v, ejected)
	if r == nil {
		return nil
	}
	if s.IgnoreExternalIPs {
		r.ExternalIPs = nil
	}
	r.Scheduler, _ = s.scheduling.Choose(r.Service.Scheduler)
	return r
}

// first returns the zero value for an empty list.
func first[T netip.Addr | netip.Prefix](list []T) (value T) {
	if len(list) > 0 {
		value = list[0]
	}
	return value
}
