package layout

import (
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/plan"
)

// route is the way of one frontend's connections, from its element in a
// top-level map to its endpoints.
type route struct {
	Part
	layout   *Layout
	node     *plan.Node
	frontend plan.Frontend
	claim    plan.Claim

	// owner is the frontend, of all of the port's, whose Part has the elements of the
	// port's lists, and after which the port's chains are named.
	owner plan.Frontend

	sets *frontendSets
	key  string
	hash uint32 // of the key
	// The frontend's element is in top, and has this verdict unless it is refused.
	top     *Set
	verdict string
	// gates are the chains ahead of the lists, in the packet's order.
	gates []ruleset.Chain
	// lists are those that the frontend leads to, and held those whose elements it has.
	lists, held []*list
	// guards says that this frontend, of all at a guarded address, has the element for that address.
	guards bool
}

// Part returns a frontend's Part, which is empty if the plan lacks it. The zero
// Frontend stands for the Part that depends on no Service.
func (l *Layout) Part(p *plan.Plan, f plan.Frontend) Part {
	if f == (plan.Frontend{}) {
		return l.base(&p.Node)
	}
	if _, served := p.Winner(f); served && f.HealthCheck {
		return l.healthCheck(&p.Node, f)
	}
	if r := l.route(p, f); r != nil {
		return r.Part
	}
	return Part{}
}

// Parts yields the whole table.
func (l *Layout) Parts(p *plan.Plan) iter.Seq2[plan.Frontend, Part] {
	return func(yield func(plan.Frontend, Part) bool) {
		if !yield(plan.Frontend{}, l.base(&p.Node)) {
			return
		}
		var guarded netip.Addr
		for f, claim := range p.Frontends() {
			guards := p.Node.Guards(f.Addr, claim.Kind) && f.Addr != guarded
			if guards {
				guarded = f.Addr
			}
			if f.HealthCheck && !yield(f, l.healthCheck(&p.Node, f)) {
				return
			}
			if claim.Kind != plan.HealthCheck && !yield(f, l.newRoute(p, f, claim, guards).Part) {
				return
			}
		}
	}
}

// firstGuarding returns the frontend that has the element for a guarded address.
func firstGuarding(p *plan.Plan, addr netip.Addr) (plan.Frontend, bool) {
	if addr.IsValid() {
		for f, claim := range p.FrontendsAt(addr) {
			if p.Node.Guards(addr, claim.Kind) {
				return f, true
			}
		}
	}
	return plan.Frontend{}, false
}

// Affected returns the frontends whose Parts may differ between two plans, given
// those whose claims do. The element for a guarded address may pass to another port.
func Affected(touched []plan.Frontend, plans ...*plan.Plan) map[plan.Frontend]bool {
	affected := make(map[plan.Frontend]bool, len(touched))
	for _, f := range touched {
		affected[f] = true
		for _, p := range plans {
			if first, ok := firstGuarding(p, f.Addr); ok {
				affected[first] = true
			}
		}
	}
	for r := range contestants(touched, plans) {
		for f := range plan.Claims(r) {
			affected[f] = true
		}
	}
	return affected
}

func (l *Layout) route(p *plan.Plan, f plan.Frontend) *route {
	claim, ok := p.Winner(f)
	if !ok || claim.Kind == plan.HealthCheck {
		return nil
	}
	first, _ := firstGuarding(p, f.Addr)
	return l.newRoute(p, f, claim, first == f)
}

// locate returns the sets for a frontend, and its key in them.
func (l *Layout) locate(f plan.Frontend) (*frontendSets, ruleset.Bytes) {
	sets, key := &l.nodePorts, make(ruleset.Bytes, 0, 24)
	if f.Addr.IsValid() {
		sets, key = &l.addresses, key.Addr(f.Addr)
	}
	return sets, key.Protocol(uint8(f.Protocol)).Port(f.Port)
}

// newRoute follows plan.Verdict.
func (l *Layout) newRoute(p *plan.Plan, f plan.Frontend, claim plan.Claim, guards bool) *route {
	n := &p.Node
	sets, key := l.locate(f)
	r := &route{
		layout: l, node: n, frontend: f, claim: claim, guards: guards,
		sets: sets, owner: ownerOf(p, f, claim), key: string(key), hash: crc32.ChecksumIEEE(key), top: sets.dispatch,
	}
	switch {
	case len(claim.Port.Cluster) == 0:
		r.top = sets.refusals
	case claim.Kind == plan.ClusterIP && !claim.LocalPolicy():
		r.verdict = r.pick("cluster-ip", clusterScope, r.markAllButPods)
	case claim.Kind == plan.ClusterIP:
		r.verdict = r.pick("cluster-ip", localScope, r.markAllButPods)
	case !claim.LocalPolicy():
		r.verdict = r.pick("external", clusterScope, r.markAll)
	default:
		r.splitByClient()
		if claim.Kind == plan.NodePort && len(claim.Port.Local) == 0 && n.StopsNodePortsAnywhere {
			r.Sets = append(r.Sets, l.droppedNodePorts) // For the addresses on which nothing translates.
		}
	}
	if claim.Restricted() && r.top == sets.dispatch {
		r.restrict()
	}
	r.holdLists()
	r.Sets, r.Elements = append(r.Sets, r.top, sets.counters), r.elements
	if guards {
		r.Sets = append(r.Sets, l.clusterIPs)
	}
	return r
}

// ownName names a chain that only this port uses. No text from the API
// gets into a name.
func (r *route) ownName(role string) string {
	f, where := r.owner, "nodeport"
	if f.Addr.IsValid() {
		where = strings.ReplaceAll(f.Addr.String(), ":", "_")
	}
	return fmt.Sprint(ownPrefix, role, "/", where, "/", strings.ToLower(f.Protocol.String()), "/", f.Port)
}

// gate puts a chain ahead of all that the route has so far.
func (r *route) gate(role string, rules func() []ruleset.Rule) {
	chain := ruleset.Chain{Name: r.ownName(role), Rules: rules}
	r.Chains, r.gates, r.verdict = append(r.Chains, chain), append([]ruleset.Chain{chain}, r.gates...), chain.Name
}

func (r *route) markAll() []ruleset.Rule { return []ruleset.Rule{ruleset.Mark(masqueradeBit(r.node))} }

func (r *route) markAllButPods() (rules []ruleset.Rule) {
	if r.node.MarksNode() {
		rules = []ruleset.Rule{ruleset.Join(ruleset.FromNode, ruleset.Mark(masqueradeBit(r.node)))}
	}
	switch {
	case r.node.MasqueradeAll:
		return r.markAll()
	case r.node.Pods.CanTell():
		return append(rules, ruleset.Join(r.fromPod(ruleset.IsNot), ruleset.Mark(masqueradeBit(r.node))))
	}
	return rules
}

func (r *route) fromPod(op ruleset.Op) ruleset.Rule {
	switch pods := r.node.Pods; pods.Interface {
	case "":
		return ruleset.Within(r.layout.ip.Source, op, pods.Prefix)
	case "+": // The kernel cannot compare no bytes.
		return ruleset.Within(r.layout.ip.Source, op, netip.PrefixFrom(r.node.Family.Unspecified(), 0))
	default:
		return ruleset.ArrivedOn(op, pods.Interface)
	}
}

// splitByClient is the Local external policy, which does not hold for pods and the node.
func (r *route) splitByClient() {
	cluster := ruleset.Goto(r.pick("cluster", clusterScope, nil))
	local := r.pick("local", localScope, nil)
	r.gate("policy", func() (rules []ruleset.Rule) {
		if r.node.Pods.CanTell() {
			rules = append(rules, ruleset.Join(r.fromPod(ruleset.Is), cluster))
		}
		rules = append(rules, ruleset.Join(ruleset.FromNode, ruleset.Mark(masqueradeBit(r.node)), cluster))
		if r.node.SendsAllToCluster(len(r.claim.Port.Local)) {
			return append(rules, cluster)
		}
		if local == ruleset.Dropped {
			return append(rules, ruleset.Drop)
		}
		return append(rules, ruleset.Goto(local))
	})
}

// restrict puts the Service's source ranges, which all of its ports share, ahead of the route.
func (r *route) restrict() {
	sum := sha256.Sum256([]byte(r.claim.Service.Name.String()))
	name := fmt.Sprintf("%sranges/%x", ownPrefix, sum[:12])
	ranges := ruleset.Chain{Name: name, Rules: func() (rules []ruleset.Rule) {
		for _, allowed := range r.node.AllowedSources(r.claim.Resolved) {
			rules = append(rules, ruleset.Join(ruleset.Within(r.layout.ip.Source, ruleset.Is, allowed), ruleset.Return))
		}
		return append(rules, ruleset.Drop)
	}}
	r.Chains, r.gates = append(r.Chains, ranges), slices.Insert(r.gates, 0, ranges)
	next := r.verdict
	r.gate("sources", func() []ruleset.Rule { return []ruleset.Rule{ruleset.Jump(ranges.Name), ruleset.Goto(next)} })
}

func (r *route) elements(set *Set, yield func(ruleset.Element)) {
	switch set {
	case r.top:
		yield(ruleset.Element{Key: r.key, Value: r.verdict})
	case r.layout.droppedNodePorts:
		yield(ruleset.Element{Key: r.key, Value: ruleset.Dropped})
	case r.sets.counters:
		yield(ruleset.Element{Key: r.key})
	case r.layout.clusterIPs:
		yield(ruleset.Element{Key: string(ruleset.Bytes{}.Addr(r.frontend.Addr))})
	default:
		for _, l := range r.held {
			l.elements(set, yield)
		}
	}
}
