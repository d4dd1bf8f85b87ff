// Package ipvs reads, drains and removes what kube-proxy's ipvs mode keeps
// outside iptables: virtual services, their addresses on kube-ipvs0, and ipsets.
// It never changes a virtual service that is not kube-proxy's.
package ipvs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"slices"

	lvs "github.com/cloudflare/ipvs"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// VirtualService is one of IPVS's frontends.
type VirtualService struct {
	// Frontend has one of the node's addresses for a NodePort.
	Frontend        plan.Frontend
	Scheduler       string
	AffinitySeconds int
	Servers         []RealServer

	id lvs.Service
}

// RealServer is an endpoint of a VirtualService.
type RealServer struct {
	Addr netip.AddrPort
	// Weight is 0 for one that takes no new connections.
	Weight int
	// Connections includes UDP flows and closed connections until they time out.
	Connections int

	id lvs.Destination
}

// Read returns kube-proxy's virtual services, apart from those in exclude.
func Read(exclude []netip.Prefix) (own []VirtualService, err error) {
	err = withIPVS(func(l *link, t table) error {
		for _, family := range ipfamily.All() {
			services, listErr := t.list(family)
			owner, ownerErr := newOwner(l, family, exclude, nil)
			if err := errors.Join(listErr, ownerErr); err != nil {
				return err
			}
			own = append(own, slices.DeleteFunc(services, func(s VirtualService) bool { return !owner.owns(s) })...)
		}
		return nil
	})
	return own, err
}

// table is IPVS's list of virtual services. It is empty on a kernel without IPVS.
type table struct{ client lvs.Client }

// withIPVS calls visit, unless there is no kube-ipvs0.
func withIPVS(visit func(*link, table) error) error {
	l, err := findLink()
	if l == nil {
		return err
	}
	client, err := lvs.New()
	if errors.Is(err, fs.ErrNotExist) {
		return visit(l, table{})
	} else if err != nil {
		return fmt.Errorf("open IPVS: %w", err)
	}
	if closer, ok := client.(io.Closer); ok {
		defer closer.Close()
	}
	return visit(l, table{client})
}

// list leaves out the virtual services that go by a packet mark, which
// kube-proxy never makes.
func (t table) list(family ipfamily.Family) ([]VirtualService, error) {
	if t.client == nil {
		return nil, nil
	}
	found, err := t.client.Services()
	if unlessGone(err) != nil {
		return nil, fmt.Errorf("list IPVS's virtual services: %w", err)
	}
	var services []VirtualService
	for _, s := range found {
		if s.FWMark != 0 || ipfamily.Of(s.Address) != family {
			continue
		}
		service := VirtualService{
			Frontend:  plan.Frontend{Addr: s.Address, Port: s.Port, Protocol: model.Protocol(s.Protocol)},
			Scheduler: s.Scheduler, id: s.Service,
		}
		if s.Flags&lvs.ServicePersistent != 0 {
			service.AffinitySeconds = int(s.Timeout)
		}
		servers, err := t.client.Destinations(s.Service)
		if unlessGone(err) != nil {
			return nil, fmt.Errorf("list the real servers of %s: %w", service.Frontend, err)
		}
		for _, d := range servers {
			service.Servers = append(service.Servers, RealServer{
				Addr: netip.AddrPortFrom(d.Address, d.Port), Weight: int(d.Weight),
				Connections: int(d.ActiveConnections + d.InactiveConnections), id: d.Destination,
			})
		}
		services = append(services, service)
	}
	return services, nil
}

// owner tells kube-proxy's virtual services of one family from other programs'.
type owner struct {
	exclude []netip.Prefix
	bound   map[netip.Addr]bool // on kube-ipvs0
	node    []netip.Addr
	listed  map[plan.Frontend]bool // in kube-proxy's ipsets
	plan    *plan.Plan             // may be nil
}

func newOwner(link *link, family ipfamily.Family, exclude []netip.Prefix, p *plan.Plan) (owner, error) {
	bound, boundErr := link.addresses(family)
	node, nodeErr := host.Addresses(family)
	listed, listedErr := listedFrontends(family)
	// An address that is also on a real interface may have other programs' ports.
	for _, addr := range node {
		delete(bound, addr)
	}
	return owner{exclude, bound, node, listed, p}, errors.Join(boundErr, nodeErr, listedErr)
}

// owns wants a sign that a virtual service is kube-proxy's: an address that only
// kube-proxy has bound, or a frontend of a Service on one of the node's addresses.
func (o owner) owns(s VirtualService) bool {
	f := s.Frontend
	switch {
	case model.Covers(o.exclude, f.Addr),
		slices.ContainsFunc(s.Servers, func(r RealServer) bool { return r.id.FwdMethod != lvs.Masquerade }):
		return false
	case o.bound[f.Addr], o.listed[f]:
		return true
	case !slices.Contains(o.node, f.Addr):
		return false
	case o.listed[onNode(f)]:
		return true
	}
	_, planned := o.claim(f)
	return planned
}

// claim returns the Service port that a virtual service stands for.
func (o owner) claim(f plan.Frontend) (plan.Claim, bool) {
	if o.plan == nil {
		return plan.Claim{}, false
	}
	if claim, ok := o.plan.Winner(f); ok || o.bound[f.Addr] {
		return claim, ok
	}
	return o.plan.Winner(onNode(f))
}

// onNode returns the NodePort with a frontend's port and protocol.
func onNode(f plan.Frontend) plan.Frontend { return plan.Frontend{Port: f.Port, Protocol: f.Protocol} }
