package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/serving"
)

// Planner turns a cluster's objects into plans, by Options that it has checked.
type Planner struct {
	serving.Options // with a Mode
	Scheduling      model.Scheduling
	// PodInterface is as in Detector.
	PodInterface string

	nodePortCIDRs   []netip.Prefix
	nodePortPrimary bool
}

var (
	interfaceName = regexp.MustCompile(`^\w[\w.@-]{0,14}\+?$`)
	localhost     = netip.MustParseAddr("127.0.0.1")
)

// NewPlanner names the first wrong option.
func NewPlanner(c serving.Options) (*Planner, error) {
	s := &Planner{Options: c}
	s.Mode = cmp.Or(c.Mode, ModeIPTables)
	if !slices.Contains(Modes, s.Mode) {
		return nil, fmt.Errorf("unknown mode %q", c.Mode)
	}
	var known bool
	s.Scheduling.Default, known = model.ParseScheduler(cmp.Or(c.Scheduler, model.Random.String()))
	if !known {
		return nil, fmt.Errorf("unknown scheduler %q", c.Scheduler)
	}
	if c.MasqueradeBit < 0 || c.MasqueradeBit > 31 {
		return nil, fmt.Errorf("masquerade bit %d is not from 0 to 31", c.MasqueradeBit)
	}
	switch c.DetectLocalMode {
	case "", "ClusterCIDR", "NodeCIDR":
	case "BridgeInterface", "InterfaceNamePrefix":
		s.PodInterface = c.PodBridgeInterface
		if c.DetectLocalMode == "InterfaceNamePrefix" {
			s.PodInterface = c.PodInterfaceNamePrefix + "+"
		}
		if !interfaceName.MatchString(s.PodInterface) || len(s.PodInterface) > 15 {
			return nil, fmt.Errorf("detect-local mode %s: %q is not the name of an interface", c.DetectLocalMode,
				s.PodInterface)
		}
	default:
		return nil, fmt.Errorf("unknown detect-local mode %q", c.DetectLocalMode)
	}
	keywords := map[string][]string{
		"primary": nil, "localhost": {"127.0.0.0/8", "::1/128"}, "all": {"0.0.0.0/0", "::/0"},
	}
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

// Plan returns one family's plan for a node with these addresses, without probes.
func (s *Planner) Plan(objects model.Snapshot, family ipfamily.Family, addresses []netip.Addr) *Plan {
	p := New(s.Node(family, objects.Node(), model.AddrsOf(addresses, family)))
	p.Node.Cluster = objects.NodeAddresses()
	for name := range objects.Names() {
		p.Set(name, s.Resolve(objects.Entry(name), p.Node.Viewpoint, nil))
	}
	return p
}

// Policy returns the part of a family's Policy that depends on the Options alone.
func (s *Planner) Policy(family ipfamily.Family) Policy {
	cidrs := model.PrefixesOf(s.nodePortCIDRs, ipfamily.IPv4)
	coversLoopback := len(cidrs) == 0 && !s.nodePortPrimary || model.Covers(cidrs, localhost)
	return Policy{
		Family: family, Behavior: BehaviorOf(s.Mode), MasqueradeAll: s.MasqueradeAll, MasqueradeBit: s.MasqueradeBit,
		LocalhostNodePorts: s.LocalhostNodePorts && family == ipfamily.IPv4 && coversLoopback,
	}
}

// Node adds the Node object, which may be nil, and the node's addresses to the policy.
func (s *Planner) Node(family ipfamily.Family, object *model.Node, addresses []netip.Addr) Node {
	n := Node{Policy: s.Policy(family), Addresses: addresses}
	object = cmp.Or(object, &model.Node{})
	n.Viewpoint = model.Viewpoint{Family: family, NodeName: s.NodeName, Zone: object.Zone}
	n.NodeIP = first(model.AddrsOf(object.IPs, family))
	if bind := s.BindAddress; bind.IsValid() && !bind.IsUnspecified() && ipfamily.Of(bind) == family {
		n.NodeIP = bind
	}
	switch {
	case s.PodInterface != "":
		n.Pods.Interface = s.PodInterface
	case s.DetectLocalMode == "NodeCIDR":
		n.Pods.Prefix = first(model.PrefixesOf(object.PodCIDRs, family))
	default:
		n.Pods.Prefix = first(model.PrefixesOf(s.ClusterCIDRs, family)).Masked()
	}
	n.NodePorts = s.nodePortAddresses(n.Policy, addresses)
	if n.MakesAddressesLocal() {
		n.ListNodePorts()
	}
	return n
}

func (s *Planner) nodePortAddresses(p Policy, addresses []netip.Addr) NodePortAddresses {
	cidrs := slices.Clone(model.PrefixesOf(s.nodePortCIDRs, p.Family))
	if s.nodePortPrimary && p.NodeIP.IsValid() && !p.NodeIP.IsLoopback() {
		cidrs = append(cidrs, netip.PrefixFrom(p.NodeIP, p.NodeIP.BitLen()))
	}
	// With primary, a family in which the Node has no address gets none.
	unlisted := len(cidrs) == 0 && !s.nodePortPrimary
	if unlisted || slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Bits() == 0 }) {
		return NodePortAddresses{All: true}
	}
	return NodePortAddresses{Only: slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool {
		return !model.Covers(cidrs, a) || a.IsLoopback() && !p.LocalhostNodePorts
	})}
}

// Resolve applies the Options to a Service. ejected may be nil.
func (s *Planner) Resolve(entry model.Entry, v model.Viewpoint, ejected model.Ejected) *model.Resolved {
	r := entry.Resolve(v, ejected)
	if r == nil {
		return nil
	}
	if s.IgnoreExternalIPs {
		r.ExternalIPs = nil
	}
	r.InternalFallsBack = BehaviorOf(s.Mode).InternalFallsBack
	r.Scheduler, _ = s.Scheduling.Choose(r.Service.Scheduler)
	r.Weigh(model.Observed{})
	return r
}

// first returns the zero value for an empty list.
func first[T netip.Addr | netip.Prefix](list []T) (value T) {
	if len(list) > 0 {
		value = list[0]
	}
	return value
}
