package nftables

import (
	"cmp"
	"maps"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/plan"
)

// delta is the difference between the kernel's table and a plan.
//
// It is written in three steps, of which most changes need only the second:
//
//   - prepare adds sets and chains that nothing leads to yet;
//   - change is what packets notice;
//   - finish takes back the refusals of frontends that have endpoints now, and
//     deletes the base chains and the data of routes that others have replaced.
//
// The steps are apart because a packet can straddle a commit. It would find a
// chain empty that came with the element leading to it, or miss both a new
// endpoint and the old refusal. Where no served frontend gets another route, the first two are one.
// A packet whose CPU is taken away can straddle any number, so finish may have to wait for it.
type delta struct {
	mirror *mirror
	table  kernel.Table
	// anew says that the table is deleted first. clash says that it must be.
	anew, clash bool
	// unhooked writes base chains as regular ones.
	unhooked bool
	// rulesFirst says that a new verdict leads to a chain that is rewritten, such as one that waited to be
	// collected. A packet can meet the verdicts from after a commit and the rules from before it.
	rulesFirst bool
	// strands says that finish may take from a served frontend's old route all that it looks up.
	strands bool

	sets   map[*layout.Set]*setDelta
	chains map[string]bool // all that were compared
	// prepare is filled as chains are compared, and rewrites wait for their turn.
	prepare  *kernel.Batch
	rewrites []rewrite
	written  map[string]mirroredChain
	// released has the chains and sets that some frontend has stopped using.
	released []string
}

type setDelta struct {
	// unwanted starts as the kernel's elements, and loses each that is wanted.
	unwanted     map[string]string
	add, replace []ruleset.Element
	replaced     []ruleset.Element // with their old values
	used         bool
	// created says that the delta creates the set, and filled how many of add are in a batch.
	created bool
	filled  int
}

type rewrite struct {
	ruleset.Chain
	rules []ruleset.Rule
	// rehook is for a base chain at another priority, as in other releases of kube-proxy.
	rehook, newHook bool
}

func newDelta(m *mirror, table kernel.Table, anew bool) *delta {
	d := &delta{
		mirror: m, table: table, anew: anew, prepare: kernel.NewBatch(table),
		sets: map[*layout.Set]*setDelta{}, chains: map[string]bool{}, written: map[string]mirroredChain{},
	}
	if anew {
		d.mirror = newMirror(m.layout, nil)
		d.prepare.AddTable() // So that there is one to delete.
		d.prepare.DeleteTable()
	}
	if !d.mirror.active {
		d.prepare.AddTable()
	}
	for set, elements := range d.mirror.contents {
		d.sets[set] = &setDelta{unwanted: elements}
	}
	return d
}

// compare fills the delta. The kernel has old, which is nil at the start, apart
// from what the mirror has read. next differs from that in the affected frontends.
func (d *delta) compare(old, next *plan.Plan, affected map[plan.Frontend]bool) {
	l := d.mirror.layout
	if old == nil || d.anew {
		for _, part := range l.Parts(next) {
			d.want(part, true, true)
		}
		d.strands = true // The old routes are not known.
		return
	}
	before := make(map[plan.Frontend]layout.Part, len(affected))
	for f := range affected {
		before[f] = l.Part(old, f)
		d.had(before[f])
	}
	newPolicy := old.Node.Policy != next.Node.Policy
	if newPolicy || len(d.mirror.contents)+len(d.mirror.reviewing) > 0 {
		for f, part := range l.Parts(next) {
			d.want(part, affected[f], affected[f] || newPolicy)
			d.strands = d.strands || leavesData(before[f], part)
		}
	} else {
		for f := range affected {
			part := l.Part(next, f)
			d.want(part, true, true)
			d.strands = d.strands || leavesData(before[f], part)
		}
	}
	// Every table has the refusals. A new Service leaves them, and should not cost a search for garbage.
	unused := func(s *layout.Set) bool { return s.Role != layout.Refusals && !d.of(s).used }
	for _, part := range before {
		if slices.ContainsFunc(part.Chains, func(c ruleset.Chain) bool { return !d.chains[c.Name] }) ||
			slices.ContainsFunc(part.Sets, unused) {
			d.released = append(d.released, namesOf(part)...)
		}
	}
}

// leavesData reports whether a frontend is still served, but no longer from some set of endpoints.
func leavesData(before, after layout.Part) bool {
	return len(after.Chains) > 0 && slices.ContainsFunc(before.Sets, func(set *layout.Set) bool {
		return set.Role == layout.Data && !slices.Contains(after.Sets, set)
	})
}

func namesOf(part layout.Part) (names []string) {
	for _, chain := range part.Chains {
		names = append(names, chain.Name)
	}
	for _, set := range part.Sets {
		names = append(names, set.Name)
	}
	return names
}

func (d *delta) of(set *layout.Set) *setDelta {
	s := d.sets[set]
	if s == nil {
		s = &setDelta{unwanted: map[string]string{}}
		d.sets[set] = s
	}
	return s
}

func (d *delta) wasRead(set *layout.Set) bool { return d.mirror.contents[set] != nil }

// had records the elements that the kernel has by the old plan.
func (d *delta) had(part layout.Part) {
	for _, set := range part.Sets {
		if s := d.of(set); !d.wasRead(set) {
			part.Elements(set, func(e ruleset.Element) { s.unwanted[e.Key] = e.Value })
		}
	}
}

// want compares what has been read of a part, and the rest if it may have changed.
func (d *delta) want(part layout.Part, newElements, newRules bool) {
	newVerdict := false
	for _, set := range part.Sets {
		if !newElements && !d.wasRead(set) {
			continue
		}
		s := d.of(set)
		if _, exists := d.mirror.sets[set.Name]; !exists && !s.used {
			d.prepare.AddSet(&set.Set)
			s.created = true
		}
		s.used = true
		changes := len(s.add) + len(s.replace)
		part.Elements(set, s.want)
		newVerdict = newVerdict || set.Role == layout.Dispatch && len(s.add)+len(s.replace) > changes
	}
	for _, chain := range part.Chains {
		if (newRules || d.mirror.reviewing[chain.Name]) && !d.chains[chain.Name] {
			d.chains[chain.Name] = true
			d.wantChain(chain)
		}
		d.rulesFirst = d.rulesFirst || newVerdict && d.isRewritten(chain.Name)
	}
}

func (d *delta) isRewritten(chain string) bool {
	_, exists := d.mirror.chains[chain]
	_, written := d.written[chain]
	return exists && written
}

func (s *setDelta) want(e ruleset.Element) {
	value, exists := s.unwanted[e.Key]
	if !exists {
		s.add = append(s.add, e)
		return
	}
	delete(s.unwanted, e.Key)
	if value != e.Value {
		s.replace, s.replaced = append(s.replace, e), append(s.replaced, ruleset.Element{Key: e.Key, Value: value})
	}
}

func (d *delta) wantChain(chain ruleset.Chain) {
	if d.unhooked {
		chain.Hook = ruleset.Hook{}
	}
	rules := chain.Rules()
	wanted := mirroredChain{kernel.ListedChain{Hook: chain.Hook}, ruleset.DigestOf(rules)}
	switch have, exists := d.mirror.chains[chain.Name]; {
	case exists && (have.Hook == ruleset.Hook{}) != (chain.Hook == ruleset.Hook{}):
		d.clash = true
	case exists && have.Hook != chain.Hook:
		d.rewrites = append(d.rewrites, rewrite{Chain: chain, rules: rules, rehook: true})
	case exists && have.digest == wanted.digest && !have.Drops:
		return
	case exists || chain.Hook != ruleset.Hook{}:
		d.rewrites = append(d.rewrites, rewrite{Chain: chain, rules: rules, newHook: !exists})
	default:
		d.prepare.AddChain(chain.Name, chain.Hook)
		d.prepare.SetRules(chain.Name, rules)
	}
	d.written[chain.Name] = wanted
}

// fill fills the change and the finish. In the change all that is new comes
// before anything goes, so it is safe wherever it has to be cut.
func (d *delta) fill(change, finish *kernel.Batch) {
	sets := slices.SortedFunc(maps.Keys(d.sets), func(a, b *layout.Set) int {
		return cmp.Or(cmp.Compare(a.Role, b.Role), cmp.Compare(a.Name, b.Name))
	})
	add := func(data bool) {
		for _, set := range sets {
			if s := d.sets[set]; (set.Role <= layout.Refusals && !set.Verdicts) == data {
				change.AddElements(&set.Set, s.add[s.filled:])
				change.ReplaceElements(&set.Set, s.replace)
			}
		}
	}
	// Rules come after what they look up, and before the verdicts that lead to them.
	d.fillNewData(change, sets)
	add(true)
	for _, r := range d.rewrites {
		r.addTo(change)
	}
	if d.rulesFirst {
		change.Cut()
	}
	add(false)
	for _, name := range d.strayHooks() {
		finish.DeleteChain(name)
	}
	rerouted := d.reroutes()
	for _, set := range slices.Backward(sets) {
		var unwanted []ruleset.Element
		for key := range d.sets[set].unwanted {
			unwanted = append(unwanted, ruleset.Element{Key: key})
		}
		if set.Role == layout.Refusals || set.Role == layout.Data && rerouted {
			finish.DeleteElements(&set.Set, unwanted)
		} else {
			change.DeleteElements(&set.Set, unwanted)
		}
	}
}

// reroutes reports whether some frontend's packets meet other rules afterwards.
func (d *delta) reroutes() bool {
	for set, s := range d.sets {
		if set.Role == layout.Dispatch && len(s.replace)+len(s.unwanted) > 0 {
			return true
		}
	}
	return len(d.rewrites) > 0
}

// fillNewData gives each new set of data a few elements in turn. The kernel grows a set's hash
// table in the background, and an element that arrives before it has done so costs twice as much.
func (d *delta) fillNewData(change *kernel.Batch, sets []*layout.Set) {
	const turn = 16
	done := func(set *layout.Set) bool {
		s := d.sets[set]
		return !s.created || set.Role != layout.Data || s.filled == len(s.add)
	}
	for sets = slices.DeleteFunc(slices.Clone(sets), done); len(sets) > 0; sets = slices.DeleteFunc(sets, done) {
		for _, set := range sets {
			s := d.sets[set]
			end := min(s.filled+turn, len(s.add))
			change.AddElements(&set.Set, s.add[s.filled:end])
			s.filled = end
		}
	}
}

func (r rewrite) addTo(batch *kernel.Batch) {
	// A new hook gets a transaction of its own. The kernel would take it back with any
	// rejected message, and each hook that goes drops what other programs have in NFQUEUE.
	if r.newHook || r.rehook {
		batch.Cut()
		defer batch.Cut()
	}
	if r.rehook {
		batch.ReplaceChain(r.Name, r.Hook)
	} else if r.Hook != (ruleset.Hook{}) {
		batch.AddChain(r.Name, r.Hook)
	}
	batch.SetRules(r.Name, r.rules)
}

// strayHooks returns the base chains that are not ours, such as kube-proxy's for
// its firewall. Other stray chains steer nothing, and can wait.
func (d *delta) strayHooks() (names []string) {
	for name := range d.mirror.reviewing {
		if d.mirror.chains[name].Hook != (ruleset.Hook{}) && !d.chains[name] {
			names = append(names, name)
		}
	}
	return names
}

// succeeded brings the mirror up to date.
func (d *delta) succeeded(m *mirror) {
	if d.anew {
		m.chains, m.sets, m.misshapen = map[string]mirroredChain{}, map[string]mirroredSet{}, false
	}
	for _, name := range d.strayHooks() {
		delete(m.chains, name)
	}
	maps.Copy(m.chains, d.written)
	for set, s := range d.sets {
		if known, exists := m.sets[set.Name]; exists || s.used {
			m.sets[set.Name] = s.applyTo(known)
		}
	}
	m.active = true
	m.forgetReads()
}

func (s *setDelta) applyTo(set mirroredSet) mirroredSet {
	for key, value := range s.unwanted {
		set.remove(ruleset.Element{Key: key, Value: value})
	}
	for i, e := range s.replace {
		set.remove(s.replaced[i])
		set.add(e)
	}
	for _, e := range s.add {
		set.add(e)
	}
	return set
}

// failed has all that the delta concerns read again: any part of it may have
// been committed, and the cause may be that the mirror was wrong.
func (d *delta) failed(m *mirror) {
	sets := map[string]bool{}
	for set := range d.sets {
		sets[set.Name] = true
	}
	m.markStale(d.chains, sets)
	if d.anew || d.clash {
		m.distrust()
	}
}
