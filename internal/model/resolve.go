package model

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Viewpoint is the node and the family for which a Service is resolved.
type Viewpoint struct {
	Family   ipfamily.Family
	NodeName string
	Zone     string
}

// Resolved is a Service as one node serves it in one family.
type Resolved struct {
	Service         *Service
	ClusterIP       netip.Addr
	ExternalIPs     []netip.Addr // without those that are in LoadBalancerIPs too
	LoadBalancerIPs []netip.Addr
	// RestrictsSources says that only SourceRanges may use LoadBalancerIPs. There may be none.
	RestrictsSources bool
	SourceRanges     []netip.Prefix
	Ports            []Port // in the order of the Service's
	LocalReady       int    // distinct addresses on this node that are ready, and not left out as dead or by weight
	// APIServers are the API servers among its frontends. It leaves them alone while their port has no endpoints.
	APIServers []netip.AddrPort
	Scheduler  Scheduler
	// InternalFallsBack lifts a Local internal policy from the External ports that have no endpoint here.
	InternalFallsBack bool
}

// Port is a Service port with its endpoints. Each list is sorted.
type Port struct {
	ServicePort
	Cluster []netip.AddrPort // used under the Cluster policy; empty only if Local is too
	Local   []netip.AddrPort // used under the Local policy
	Serving []netip.AddrPort // may keep the flows that they have

	// Given has the weights that the slices give. Weigh makes those of Cluster and Local from them.
	Given, ClusterWeights, LocalWeights Weights
	Turn                                Turn
}

// Resolve returns nil if the Service does not exist in v's family.
func (e Entry) Resolve(v Viewpoint, ejected Ejected) *Resolved {
	if e.Service == nil {
		return nil
	}
	clusterIPs := AddrsOf(e.Service.ClusterIPs, v.Family)
	if len(clusterIPs) == 0 {
		return nil
	}
	r := &Resolved{
		Service:         e.Service,
		ClusterIP:       clusterIPs[0],
		ExternalIPs:     Without(AddrsOf(e.Service.ExternalIPs, v.Family), e.Service.LoadBalancerIPs),
		LoadBalancerIPs: AddrsOf(e.Service.LoadBalancerIPs, v.Family),
		APIServers:      e.Service.apiServersAmong(e.apiServers),
		Ports:           make([]Port, len(e.Service.Ports)),
	}
	r.SourceRanges, r.RestrictsSources = e.Service.sourcesIn(v.Family)
	var localReady []netip.Addr
	for i, listed := range e.Service.listings(e.usedSlices(v.Family)) {
		port, all := e.Service.Ports[i], candidates(listed, v)
		alive := survivorsByWeight(port, all, ejected)
		r.Ports[i] = choose(port, all, alive, v)
		for _, c := range wanted(filter(alive, candidate.ready)) {
			if c.local {
				localReady = append(localReady, c.Addr)
			}
		}
	}
	slices.SortFunc(localReady, netip.Addr.Compare)
	r.LocalReady = len(slices.Compact(localReady))
	return r
}

// External reports whether p has a frontend other than the ClusterIP.
func (r *Resolved) External(p *Port) bool {
	return p.NodePort != 0 || len(r.ExternalIPs)+len(r.LoadBalancerIPs) > 0
}

// InternalLocal reports whether p's ClusterIP leads to local endpoints only.
func (r *Resolved) InternalLocal(p *Port) bool {
	return r.Service.InternalLocal && (len(p.Local) > 0 || !r.InternalFallsBack || !r.External(p))
}

// Port returns the port with like's name and protocol. r may be nil.
func (r *Resolved) Port(like ServicePort) *Port {
	if r == nil {
		return nil
	}
	if i, found := r.Service.indexOf(like.key()); found {
		return &r.Ports[i]
	}
	return nil
}

// Restrict returns a copy of r with only the endpoints that keep allows.
func (r *Resolved) Restrict(keep func(ServicePort, netip.AddrPort) bool) *Resolved {
	out := *r
	out.Ports = slices.Clone(r.Ports)
	local := map[netip.Addr]bool{}
	for i := range out.Ports {
		p := &out.Ports[i]
		kept := func(e netip.AddrPort) bool { return keep(p.ServicePort, e) }
		p.Cluster, p.Local, p.Serving = filter(p.Cluster, kept), filter(p.Local, kept), filter(p.Serving, kept)
		if len(p.Cluster) == 0 {
			p.Cluster, p.ClusterWeights = p.Local, p.LocalWeights
		}
		for _, e := range p.Local {
			local[e.Addr()] = true
		}
	}
	out.LocalReady = min(out.LocalReady, len(local))
	return &out
}

// WithoutAffinity returns a copy of r that has no affinity.
func (r *Resolved) WithoutAffinity() *Resolved {
	out, service := *r, *r.Service
	out.Service, service.AffinitySeconds = &service, 0
	return &out
}

// WithoutEndpoints returns a copy of r that refuses every connection.
func (r *Resolved) WithoutEndpoints() *Resolved {
	return r.Restrict(func(ServicePort, netip.AddrPort) bool { return false })
}

// Contains reports whether a sorted list holds e.
func Contains(sorted []netip.AddrPort, e netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(sorted, e, netip.AddrPort.Compare)
	return found
}

// Intersect returns the endpoints of a that the sorted list b holds too.
func Intersect(a, b []netip.AddrPort) []netip.AddrPort {
	return slices.DeleteFunc(slices.Clone(a), func(e netip.AddrPort) bool { return !Contains(b, e) })
}

// Union returns the endpoints that are in a or b, sorted.
func Union(a, b []netip.AddrPort) []netip.AddrPort {
	return slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(a, b)), netip.AddrPort.Compare))
}

// ProbeTargets returns the TCP endpoints that the Service could use, sorted.
func (e Entry) ProbeTargets(v Viewpoint) []netip.AddrPort {
	if !e.Service.InFamily(v.Family) {
		return nil
	}
	var all []netip.AddrPort
	for i, listed := range e.Service.listings(e.usedSlices(v.Family)) {
		if e.Service.Ports[i].Protocol == TCP {
			all = append(all, targets(filter(candidates(listed, v), candidate.usable))...)
		}
	}
	slices.SortFunc(all, netip.AddrPort.Compare)
	return slices.Compact(all)
}
