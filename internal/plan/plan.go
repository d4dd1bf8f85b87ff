// Package plan says, in types, what a node does with Service traffic: which
// frontends there are, which Service owns each, and the verdict for each kind of
// client. A data plane turns a plan into rules; explain, conntrack, held ports
// and status read the same plan. It is pure, and knows nothing of any kernel.
package plan

import (
	"iter"
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/cow"
)

// Plan is one IP family's Services and frontends. A change costs time in
// proportion to the Service that changed. It belongs to one goroutine; others
// get a Snapshot.
type Plan struct {
	// Node is the configuration under which the Services are served.
	Node Node

	services  cow.Map[model.Name, *model.Resolved]
	claims    cow.Map[Frontend, []Claim] // the winner first
	contested cow.Map[Frontend, struct{}]
	closed    cow.Map[model.Name, struct{}]
	counts    Counts
	touched   map[Frontend]bool
}

// New returns the plan of a cluster without Services.
func New(node Node) *Plan {
	return &Plan{
		Node: node, services: cow.New[model.Name, *model.Resolved](model.CompareNames),
		claims: cow.New[Frontend, []Claim](Frontend.Compare), contested: cow.New[Frontend, struct{}](Frontend.Compare),
		closed: cow.New[model.Name, struct{}](model.CompareNames), touched: map[Frontend]bool{},
	}
}

// Snapshot returns, in constant time, a copy that any goroutine may read and
// none may change.
func (p *Plan) Snapshot() *Plan {
	return &Plan{
		Node: p.Node, services: p.services.Snapshot(), claims: p.claims.Snapshot(),
		contested: p.contested.Snapshot(), closed: p.closed.Snapshot(), counts: p.counts,
	}
}

// Set replaces one Service, or removes it if r is nil.
func (p *Plan) Set(name model.Name, r *model.Resolved) {
	old := p.Service(name)
	for f, c := range Claims(old) {
		claims, _ := p.claims.Get(f)
		p.setClaims(f, slices.DeleteFunc(slices.Clone(claims), func(other Claim) bool { return other == c }))
	}
	for f, c := range Claims(r) {
		claims, _ := p.claims.Get(f)
		p.setClaims(f, append(slices.Clip(claims), c))
	}
	p.counts.add(old, -1)
	p.counts.add(r, +1)
	if r == nil {
		p.services.Delete(name)
	} else {
		p.services.Set(name, r)
	}
	if r != nil && r.Closed() {
		p.closed.Set(name, struct{}{})
	} else {
		p.closed.Delete(name)
	}
}

func (p *Plan) setClaims(f Frontend, claims []Claim) {
	p.touched[f] = true
	rank(claims)
	if len(claims) == 0 {
		p.claims.Delete(f)
	} else {
		p.claims.Set(f, claims)
	}
	if len(losers(claims)) > 0 {
		p.contested.Set(f, struct{}{})
	} else {
		p.contested.Delete(f)
	}
}

// Touched returns the frontends that may have come, gone or changed since its
// last call. They are sorted, so that looking them all up stays within the CPU's caches.
func (p *Plan) Touched() []Frontend {
	frontends := slices.SortedFunc(maps.Keys(p.touched), Frontend.Compare)
	p.touched = map[Frontend]bool{} // A cleared map would keep the size of the first, full pass.
	return frontends
}

// Service returns nil for a Service that the plan does not have.
func (p *Plan) Service(name model.Name) *model.Resolved {
	r, _ := p.services.Get(name)
	return r
}

// Services yields every Service, sorted by name.
func (p *Plan) Services() iter.Seq2[model.Name, *model.Resolved] { return p.services.All() }

// Frontends yields every frontend with its winning claim, sorted.
func (p *Plan) Frontends() iter.Seq2[Frontend, Claim] {
	return func(yield func(Frontend, Claim) bool) {
		for f, claims := range p.claims.All() {
			if !yield(f, claims[0]) {
				return
			}
		}
	}
}

// FrontendsAt is Frontends for one address. The zero address gives the node's own ports.
func (p *Plan) FrontendsAt(addr netip.Addr) iter.Seq2[Frontend, Claim] {
	return func(yield func(Frontend, Claim) bool) {
		for f, claims := range p.claims.From(Frontend{Addr: addr}) {
			if f.Addr != addr || !yield(f, claims[0]) {
				return
			}
		}
	}
}

// Winner returns the claim that a frontend follows.
func (p *Plan) Winner(f Frontend) (Claim, bool) {
	if claims, ok := p.claims.Get(f); ok {
		return claims[0], true
	}
	return Claim{}, false
}

// Losers returns the other Services that claim a frontend.
func (p *Plan) Losers(f Frontend) []model.Name {
	claims, _ := p.claims.Get(f)
	return losers(claims)
}

func losers(claims []Claim) (names []model.Name) {
	for _, c := range claims {
		if c.Service != claims[0].Service && !slices.Contains(names, c.Service.Name) {
			names = append(names, c.Service.Name)
		}
	}
	return names
}

// Contested returns the frontends that several Services claim, sorted.
func (p *Plan) Contested() []Frontend { return p.contested.Keys() }

// Closed returns the Services for which model.Resolved.Closed holds, sorted.
func (p *Plan) Closed() []model.Name { return p.closed.Keys() }

// Counts returns the size of the plan.
func (p *Plan) Counts() Counts { return p.counts }

// Counts is the size of a Plan.
type Counts struct {
	Services, Endpoints int
	// Ports that have endpoints, but none here for a Local traffic policy.
	NoLocalInternal, NoLocalExternal int
}

func (c *Counts) add(r *model.Resolved, sign int) {
	if r == nil {
		return
	}
	c.Services += sign
	for i := range r.Ports {
		p := &r.Ports[i]
		c.Endpoints += sign * len(p.Serving)
		if len(p.Cluster) == 0 || len(p.Local) > 0 {
			continue
		}
		if r.Service.InternalLocal {
			c.NoLocalInternal += sign
		}
		if r.Service.ExternalLocal && r.External(p) {
			c.NoLocalExternal += sign
		}
	}
}
