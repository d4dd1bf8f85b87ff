package rules

import (
	"iter"
	"maps"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/shrink"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// roots says which top-level chain starts with each tree.
var roots = [treeCount]iptrestore.Chain{
	natAddresses:       nat(Services),
	natNodePorts:       nat(NodePorts),
	filterInternal:     filter(Services),
	filterExternal:     filter(externalServices),
	filterNodePorts:    filter(externalServices),
	filterFirewall:     filter(proxyFirewall),
	filterHealthChecks: filter(NodePorts),
}

// Ruleset is all the chains of one family. A change costs time in proportion to
// the Service that changed. It is not safe for concurrent use.
type Ruleset struct {
	options   Options
	nodePorts NodePortAddresses
	services  map[model.Name]service
	claims    map[Frontend][]Claim // the winner first
	contested map[Frontend]bool
	trees     [treeCount]tree
	chains    map[iptrestore.Chain][]string
	counts    Counts
	deleted   shrink.Deletions // of chains and frontends

	touched    map[Frontend]bool
	changed    map[iptrestore.Chain]bool
	rootsStale bool
}

type service struct {
	Version
	chains []string
}

// New returns the rules of a cluster without Services.
func New(o Options, nodePorts NodePortAddresses) *Ruleset {
	r := &Ruleset{
		services: map[model.Name]service{}, claims: map[Frontend][]Claim{}, contested: map[Frontend]bool{},
		chains: map[iptrestore.Chain][]string{}, touched: map[Frontend]bool{}, changed: map[iptrestore.Chain]bool{},
	}
	for id := range r.trees {
		prefix := filterPrefix + "0"
		if roots[id].Table == NAT {
			prefix = TreePrefix
		}
		r.trees[id] = tree{nodes: map[key]node{}, name: func(k key) string { return prefix + hash(strconv.Itoa(id) + string(k))[1:] }}
	}
	r.Configure(o, nodePorts)
	return r
}

// Options returns the options last given.
func (r *Ruleset) Options() Options { return r.options }

// Configure changes the options. Ownership must stay as it is: see Owned.
func (r *Ruleset) Configure(o Options, nodePorts NodePortAddresses) {
	changed := o != r.options
	r.options, r.nodePorts, r.rootsStale = o, nodePorts, true
	for chain, rules := range baseChains(o) {
		r.put(chain, rules)
	}
	if changed {
		for name, s := range r.services {
			r.Set(name, s.Version)
		}
	}
}

// Get returns the Version last set.
func (r *Ruleset) Get(name model.Name) Version { return r.services[name].Version }

// Set replaces one Service's rules.
func (r *Ruleset) Set(name model.Name, v Version) {
	old, chains := r.services[name], serviceChains(r.options, v)
	for _, chain := range old.chains {
		if _, kept := chains[chain]; !kept {
			r.remove(nat(chain))
		}
	}
	for chain, rules := range chains {
		r.put(nat(chain), rules)
	}
	for f, c := range Claims(old.Current) {
		r.claims[f], r.touched[f] = slices.DeleteFunc(r.claims[f], func(other Claim) bool { return other == c }), true
	}
	for f, c := range Claims(v.Current) {
		r.claims[f], r.touched[f] = append(r.claims[f], c), true
	}
	r.counts.add(old.Current, -1)
	r.counts.add(v.Current, +1)
	if v.Current == nil {
		delete(r.services, name)
	} else {
		r.services[name] = service{v, slices.Collect(maps.Keys(chains))}
	}
}

func (r *Ruleset) put(chain iptrestore.Chain, rules []string) {
	if old, ok := r.chains[chain]; !ok || !slices.Equal(old, rules) {
		r.chains[chain], r.changed[chain] = rules, true
	}
}

func (r *Ruleset) remove(chain iptrestore.Chain) {
	delete(r.chains, chain)
	r.deleted++
	r.changed[chain] = true
}

type tableSink struct {
	*Ruleset
	table string
}

func (s tableSink) set(name string, rules []string) {
	s.put(iptrestore.Chain{Table: s.table, Name: name}, rules)
}

func (s tableSink) drop(name string) { s.remove(iptrestore.Chain{Table: s.table, Name: name}) }

// Flush brings the dispatch trees up to date, and returns the chains and the
// frontends that may have changed since the last Flush. What the other methods
// say about frontends and trees holds only after it.
func (r *Ruleset) Flush() (chains []iptrestore.Chain, frontends []Frontend) {
	frontends = slices.Collect(maps.Keys(r.touched))
	for _, f := range frontends {
		r.settle(f)
	}
	for id := range r.trees {
		r.rootsStale = r.trees[id].flush(tableSink{r, roots[id].Table}) || r.rootsStale
	}
	if r.rootsStale {
		tops := map[iptrestore.Chain][]string{}
		for id, root := range roots {
			tops[root] = append(tops[root], r.trees[id].root...)
		}
		tops[nat(Services)] = append(tops[nat(Services)], nodePortDispatch(r.options, r.nodePorts)...)
		for chain, rules := range tops {
			r.put(chain, rules)
		}
	}
	chains = slices.Collect(maps.Keys(r.changed))
	// New maps, since a cleared one keeps the size of the first, full pass.
	r.touched, r.changed, r.rootsStale = map[Frontend]bool{}, map[iptrestore.Chain]bool{}, false
	if r.deleted.Due(len(r.chains) + len(r.claims)) {
		r.services, r.claims, r.chains = shrink.Map(r.services), shrink.Map(r.claims), shrink.Map(r.chains)
	}
	return chains, frontends
}

// settle picks a frontend's winner, and gives the trees its rules.
func (r *Ruleset) settle(f Frontend) {
	var rules [treeCount]string
	claims := r.claims[f]
	delete(r.contested, f)
	if len(claims) == 0 {
		delete(r.claims, f)
		r.deleted++
	} else {
		slices.SortFunc(claims, compareClaims)
		rules = frontendRules(r.options, f, claims[0])
		if len(r.Losers(f)) > 0 {
			r.contested[f] = true
		}
	}
	k := keyOf(f)
	for id := range treeCount {
		// A NodePort and a health check of one number have the same key.
		if f.HealthCheck == (id == filterHealthChecks) {
			r.trees[id].set(k, f, rules[id])
		}
	}
}

// Standalone returns the rules that Set would add for v, with its frontends'
// rules in the top-level chains: enough to ask whether the kernel takes them.
func (o Options) Standalone(v Version) map[iptrestore.Chain][]string {
	chains := map[iptrestore.Chain][]string{}
	for name, rules := range serviceChains(o, v) {
		chains[nat(name)] = rules
	}
	for f, c := range Claims(v.Current) {
		for id, rule := range frontendRules(o, f, c) {
			if rule != "" {
				chains[roots[id]] = append(chains[roots[id]], rule)
			}
		}
	}
	return chains
}

// Chain returns a chain's rules, which the caller must not change.
func (r *Ruleset) Chain(chain iptrestore.Chain) ([]string, bool) {
	rules, ok := r.chains[chain]
	return rules, ok
}

// Chains returns every chain.
func (r *Ruleset) Chains() map[iptrestore.Chain][]string { return maps.Clone(r.chains) }

// Owner returns the Service port that a nat chain belongs to.
func (r *Ruleset) Owner(chain string) (model.Name, model.ServicePort, bool) {
	for name, s := range r.services {
		if !slices.Contains(s.chains, chain) {
			continue
		}
		for i, p := range s.base.Ports {
			chains := chainSet{}
			if chains.addPort(r.options, s.Version, i); chains[chain] != nil {
				return name, p.ServicePort, true
			}
		}
	}
	return model.Name{}, model.ServicePort{}, false
}

// Differing returns the Services that have a chain which is not as in actual.
func (r *Ruleset) Differing(actual func(iptrestore.Chain) ([]string, bool)) []model.Name {
	var names []model.Name
	for name, s := range r.services {
		if slices.ContainsFunc(s.chains, func(chain string) bool {
			rules, _ := actual(nat(chain))
			return !slices.Equal(rules, r.chains[nat(chain)])
		}) {
			names = append(names, name)
		}
	}
	return names
}

// Frontends yields every frontend.
func (r *Ruleset) Frontends() iter.Seq[Frontend] { return maps.Keys(r.claims) }

// Contested yields the frontends that several Services claim.
func (r *Ruleset) Contested() iter.Seq[Frontend] { return maps.Keys(r.contested) }

// Winner returns the claim that a frontend's rules follow.
func (r *Ruleset) Winner(f Frontend) (Claim, bool) {
	if claims := r.claims[f]; len(claims) > 0 {
		return claims[0], true
	}
	return Claim{}, false
}

// Losers returns the other Services that claim a frontend.
func (r *Ruleset) Losers(f Frontend) []model.Name {
	var losers []model.Name
	for _, c := range r.claims[f] {
		if c.Service != r.claims[f][0].Service && !slices.Contains(losers, c.Service.Name) {
			losers = append(losers, c.Service.Name)
		}
	}
	return losers
}

// Counts returns the size of the Ruleset.
func (r *Ruleset) Counts() Counts { return r.counts }

// Counts is the size of a Ruleset.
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
