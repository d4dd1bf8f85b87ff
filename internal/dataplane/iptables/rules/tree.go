package rules

import (
	"cmp"
	"maps"
	"slices"
	"sort"
	"strings"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

const (
	// maxLeaf frontends fit in one chain. More are split by the first digit in
	// which their keys differ.
	maxLeaf = 16
	// A group of up to maxInline frontends stays in the splitting chain: a
	// jump costs a packet as much as a few rules do.
	maxInline = 4
	// maxDepth bounds the chains below a tree's root. nft allows 15 on a path:
	// the root, these, six of a Service (FW, EXT, SVC, bucket, hairpin, mark)
	// and the writer's helper chain.
	maxDepth = 7
)

// tree dispatches on frontends in a number of rules that grows with the
// logarithm of their count. Its shape depends only on which frontends it has,
// and a change renders only the chains on that frontend's path.
type tree struct {
	chain    func(prefix key) iptrestore.Chain // for all keys with that prefix
	original bool                              // it goes by the destination before DNAT
	leaves   []leaf                            // sorted by key
	pending  map[key]leaf                      // an empty rule deletes
	nodes    map[key]node                      // the root's key is ""
	root     []string
}

type leaf struct {
	key      key
	frontend plan.Frontend
	rule     string
}

type node struct {
	depth    int
	children []key
}

func compareLeaf(l leaf, k key) int { return cmp.Compare(l.key, k) }

// set gives a frontend's rule, or "" for none. k is keyOf(f).
func (t *tree) set(k key, f plan.Frontend, rule string) {
	i, found := slices.BinarySearchFunc(t.leaves, k, compareLeaf)
	if found && t.leaves[i].rule == rule || !found && rule == "" {
		delete(t.pending, k)
		return
	}
	if t.pending == nil {
		t.pending = map[key]leaf{}
	}
	t.pending[k] = leaf{k, f, rule}
}

// flush renders what changed, and reports whether anything did.
func (t *tree) flush(into *Ruleset) bool {
	if len(t.pending) == 0 {
		return false
	}
	pass := treePass{tree: t, into: into, changed: slices.Sorted(maps.Keys(t.pending)), kept: map[key]bool{}}
	t.merge(pass.changed)
	t.root = pass.render("", t.leaves, 0)
	for _, prefix := range pass.orphans {
		pass.prune(prefix)
	}
	return true
}

// merge moves the pending leaves, whose keys are changed, into place.
func (t *tree) merge(changed []key) {
	const few = 16 // Up to here, moving the tail each time beats a copy of all.
	pending := t.pending
	t.pending = nil
	if len(changed) <= few {
		for _, k := range changed {
			before, after := splitAt(t.leaves, k)
			t.leaves = slices.Replace(t.leaves, len(before), len(t.leaves)-len(after), pending[k].unlessDeleted()...)
		}
		return
	}
	merged, rest := make([]leaf, 0, len(t.leaves)+len(changed)), t.leaves
	for _, k := range changed {
		var before []leaf
		before, rest = splitAt(rest, k)
		merged = append(append(merged, before...), pending[k].unlessDeleted()...)
	}
	merged = append(merged, rest...)
	t.leaves = merged
}

// splitAt returns the leaves on either side of k.
func splitAt(leaves []leaf, k key) (before, after []leaf) {
	i, found := slices.BinarySearchFunc(leaves, k, compareLeaf)
	if found {
		return leaves[:i], leaves[i+1:]
	}
	return leaves[:i], leaves[i:]
}

func (l leaf) unlessDeleted() []leaf {
	if l.rule == "" {
		return nil
	}
	return []leaf{l}
}

// treePass is one flush.
type treePass struct {
	*tree
	into    *Ruleset
	changed []key
	kept    map[key]bool
	orphans []key // former children of rendered nodes; they may have a new parent
}

// render returns the rules of the chain for leaves, which all start with prefix.
func (p *treePass) render(prefix key, leaves []leaf, depth int) []string {
	var rules []string
	n := node{depth: depth}
	split := 0
	if len(leaves) > maxLeaf && depth < maxDepth {
		split = shared(leaves) + 1
	}
	for len(leaves) > 0 {
		child := leaves[0].key[:split]
		group := leaves[:sort.Search(len(leaves), func(i int) bool { return leaves[i].key[:split] != child })]
		leaves = leaves[len(group):]
		if split == 0 || len(group) <= maxInline {
			for _, l := range group {
				rules = append(rules, l.rule)
			}
			continue
		}
		// The match is as narrow as the group, so that other traffic stays out.
		chain := p.chain(child)
		match := p.into.options.Lacks.rangeMatch
		if p.original {
			match = originalMatch
		}
		rules = append(rules, match(group[0].frontend, shared(group))+"-j "+chain.Name)
		n.children, p.kept[child] = append(n.children, child), true
		if old, ok := p.nodes[child]; !ok || old.depth != depth+1 || p.changedUnder(child) {
			p.into.put(chain, p.render(child, group, depth+1), nil)
		}
	}
	p.orphans = append(p.orphans, p.nodes[prefix].children...)
	p.nodes[prefix] = n
	return rules
}

func shared(sorted []leaf) int { return commonDigits(sorted[0].key, sorted[len(sorted)-1].key) }

func (p *treePass) changedUnder(prefix key) bool {
	i, _ := slices.BinarySearch(p.changed, prefix)
	return i < len(p.changed) && strings.HasPrefix(string(p.changed[i]), string(prefix))
}

func (p *treePass) prune(prefix key) {
	n, exists := p.nodes[prefix]
	if !exists || p.kept[prefix] {
		return
	}
	delete(p.nodes, prefix)
	p.into.remove(p.chain(prefix))
	for _, child := range n.children {
		p.prune(child)
	}
}
