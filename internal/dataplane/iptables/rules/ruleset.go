package rules

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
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
	filterGuards:       filter(Services),

	filterAccepted:          filter(accepted),
	filterAcceptedNodePorts: filter(accepted),
}

// Ruleset is all the chains of one family. A change costs time in proportion to
// the Service that changed. It belongs to one goroutine; others get a Snapshot.
type Ruleset struct {
	View
	plan      *plan.Plan // of the last Flush
	nodePorts plan.NodePortAddresses
	services  map[model.Name]service
	trees     [treeCount]tree
	sets      setLedger
	turns     turns
	users     map[iptrestore.Chain]int // of each shared chain
	guards    map[netip.Addr]string    // the chain of each guarded address
	deleted   shrink.Deletions         // of Services

	changed    map[iptrestore.Chain]bool
	rootsStale bool
	treesStale bool // the rule of any frontend may have changed
}

type service struct {
	Version
	chains []string
}

// New returns the rules of a cluster without Services.
func New(o Options, nodePorts plan.NodePortAddresses) *Ruleset {
	r := newRuleset()
	r.Configure(o, nodePorts)
	return r
}

func newRuleset() *Ruleset {
	r := &Ruleset{
		View: newView(), services: map[model.Name]service{}, changed: map[iptrestore.Chain]bool{},
		guards: map[netip.Addr]string{}, users: map[iptrestore.Chain]int{},
		turns: turns{shifts: map[model.Name]model.Turn{}},
	}
	for id := range treeCount {
		prefix, unused := filterPrefix+"0", 1 // of the hash's characters
		if roots[id].Table == NAT {
			prefix = TreePrefix
		} else if slices.Contains(firewallTrees, id) {
			prefix, unused = accepted+"-", 2
		}
		chain := func(k key) iptrestore.Chain {
			name := prefix + hash(strconv.Itoa(int(id)) + string(k))[unused:]
			return iptrestore.Chain{Table: roots[id].Table, Name: name}
		}
		r.trees[id] = tree{nodes: map[key]node{}, chain: chain, original: roots[id].Name == accepted}
	}
	return r
}

// Configure changes the options. Ownership must stay as it is: see Owned.
func (r *Ruleset) Configure(o Options, nodePorts plan.NodePortAddresses) {
	changed := o != r.options
	r.options, r.nodePorts, r.rootsStale = o, nodePorts, true
	for chain, rules := range baseChains(o) {
		r.put(chain, rules, nil)
	}
	if changed {
		r.treesStale = true
		for name, s := range r.services {
			r.Set(name, s.Version)
		}
	}
}

// Get returns the Version last set.
func (r *Ruleset) Get(name model.Name) Version { return r.services[name].Version }

// Set replaces one Service's rules.
func (r *Ruleset) Set(name model.Name, v Version) {
	var names []string
	o := r.sets.admit(r.options, name, v)
	o.shift = r.turns.follow(name, v.base)
	for i := 0; v.base != nil && i < len(v.base.Ports); i++ {
		chains, owner := chainSet{}, &Owner{name, v.base.Ports[i].ServicePort}
		chains.addPort(o, v, i)
		for chain, rules := range chains {
			if isShared(chain) {
				r.share(nat(chain), rules)
			} else {
				r.put(nat(chain), rules, owner)
			}
			names = append(names, chain)
		}
	}
	slices.Sort(names)
	for _, chain := range r.services[name].chains {
		if isShared(chain) {
			r.release(nat(chain))
		} else if _, kept := slices.BinarySearch(names, chain); !kept {
			r.remove(nat(chain))
		}
	}
	if v.Current != nil {
		r.services[name] = service{v, names}
		return
	}
	delete(r.services, name)
	r.deleted++
	if r.deleted.Due(len(r.services)) {
		r.services = shrink.Map(r.services)
		r.turns.shifts = shrink.Map(r.turns.shifts)
	}
}

func (r *Ruleset) put(chain iptrestore.Chain, rules []string, owner *Owner) {
	if old, ok := r.Chain(chain); ok && slices.Equal(old, rules) {
		rules = old // The writer shares it.
	} else {
		r.changed[chain] = true
	}
	r.chains.Set(chain, ownedRules{rules, owner})
}

func (r *Ruleset) remove(chain iptrestore.Chain) {
	r.chains.Delete(chain)
	r.changed[chain] = true
}

// share adds a user to a chain whose name follows from its rules, and release takes one away.
func (r *Ruleset) share(chain iptrestore.Chain, rules []string) {
	r.users[chain]++
	if r.users[chain] == 1 {
		r.put(chain, rules, nil)
	}
}

func (r *Ruleset) release(chain iptrestore.Chain) {
	r.users[chain]--
	if r.users[chain] == 0 {
		delete(r.users, chain)
		r.remove(chain)
	}
}

// Flush brings the dispatch trees up to date with a plan, in which these frontends
// have changed. It returns the chains that may have changed since the last Flush.
func (r *Ruleset) Flush(p *plan.Plan, frontends map[plan.Frontend]bool) []iptrestore.Chain {
	if r.treesStale {
		all := map[plan.Frontend]bool{}
		maps.Copy(all, frontends)
		for f := range p.Frontends() {
			all[f] = true
		}
		frontends = all
	}
	r.plan, r.treesStale = p, false
	addresses := map[netip.Addr]bool{}
	// In order, so that looking them all up stays within the CPU's caches.
	for _, f := range slices.SortedFunc(maps.Keys(frontends), plan.Frontend.Compare) {
		var rules [treeCount]string
		if claim, served := r.plan.Winner(f); served {
			rules = frontendRules(r.options, f, claim)
		}
		r.setLeaves(f, rules)
		if r.options.Guard != plan.GuardNothing && f.Addr.IsValid() && !addresses[f.Addr] {
			addresses[f.Addr] = true
			r.guard(f.Addr)
		}
	}
	if r.flushTrees() || r.rootsStale {
		r.putRoots()
	}
	return r.takeChanged()
}

// setLeaves gives the trees a frontend's rules.
func (r *Ruleset) setLeaves(f plan.Frontend, rules [treeCount]string) {
	k := keyOf(f)
	for id := range treeCount {
		// A NodePort and a health check of one number have the same key.
		if f.HealthCheck == (id == filterHealthChecks) {
			r.trees[id].set(k, f, rules[id])
		}
	}
}

// flushTrees reports whether any has changed.
func (r *Ruleset) flushTrees() (changed bool) {
	for id := range r.trees {
		changed = r.trees[id].flush(r) || changed
	}
	return changed
}

// putRoots renders the top-level chains.
func (r *Ruleset) putRoots() {
	tops := firewallRoots(r.options, &r.trees)
	for id, root := range roots {
		rules := r.trees[id].root
		if treeID(id) == filterNodePorts && !r.options.StopsNodePortsAnywhere {
			tops[filter(stoppedNodePorts)], rules = rules, nodePortDispatch(r.options, r.nodePorts, stoppedNodePorts)
		}
		if !slices.Contains(firewallTrees, treeID(id)) {
			tops[root] = append(tops[root], rules...)
		}
	}
	tops[nat(Services)] = append(tops[nat(Services)], nodePortDispatch(r.options, r.nodePorts, NodePorts)...)
	tops[filter(Services)] = append(tops[filter(Services)], unusedClusterIPs(&r.plan.Node)...)
	tops[filter(proxyFirewall)] = append(tops[filter(proxyFirewall)], refusalDispatch(r.options)...)
	for chain, rules := range tops {
		r.put(chain, rules, nil)
	}
	r.rootsStale = false
}

func (r *Ruleset) takeChanged() []iptrestore.Chain {
	chains := slices.Collect(maps.Keys(r.changed))
	r.changed = map[iptrestore.Chain]bool{} // A cleared map would keep the size of the first, full pass.
	return chains
}

// Standalone returns the rules that Set would add for v, with its frontends'
// rules in the top-level chains: enough to ask whether the kernel takes them.
func (o Options) Standalone(v Version) map[iptrestore.Chain][]string {
	o.ClientSets = false // They may not exist yet.
	chains := map[iptrestore.Chain][]string{}
	own := chainSet{}
	for i := 0; v.base != nil && i < len(v.base.Ports); i++ {
		own.addPort(o, v, i)
	}
	for name, rules := range own {
		chains[nat(name)] = rules
	}
	for f, c := range plan.Claims(v.Current) {
		for id, rule := range frontendRules(o, f, c) {
			if rule != "" {
				chains[roots[id]] = append(chains[roots[id]], rule)
			}
		}
	}
	return chains
}
