package compare

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// iptablesRules is the rules of kube-proxy's iptables mode.
type iptablesRules struct {
	node   *plan.Node
	jumps  []iptrestore.Jump
	chains map[iptrestore.Chain][]string
	// lists are the chains that have rules for every frontend. Each is indexed,
	// as walking it for each frontend would take quadratic time. The zero
	// frontend has the rules that name no port.
	lists map[iptrestore.Chain]map[plan.Frontend][]int
}

// summary is what a rule is for, and where it leads.
type summary struct {
	frontend plan.Frontend
	target   string
}

func summarize(rule string) (s summary) {
	r := parseForeign(rule, conditions{})
	s.target, _, _ = strings.Cut(r.target, " ")
	if port, err := strconv.ParseUint(r.destination.ports, 10, 16); err == nil && port != 0 {
		s.frontend = plan.Frontend{Port: uint16(port), Protocol: model.ParseProtocol(r.protocol)}
		if r.destination.prefix.IsSingleIP() {
			s.frontend.Addr = r.destination.prefix.Addr()
		}
	}
	return s
}

// readIPTables reads the rules that the wanted frontends can reach, or all if wanted is nil.
func readIPTables(
	ctx context.Context, backend iptrestore.Backend, node *plan.Node, wanted []plan.Frontend,
) (kernelRules, error) {
	kernel, err := iptrestore.Open(ctx, backend, node.Family)
	if err != nil {
		return nil, err
	}
	r := &iptablesRules{
		node: node, chains: map[iptrestore.Chain][]string{}, lists: map[iptrestore.Chain]map[plan.Frontend][]int{},
	}
	for _, table := range []string{rules.NAT, rules.Filter} {
		if err := r.readTable(ctx, kernel, table, wanted); err != nil {
			return nil, err
		}
	}
	return r, nil
}

func (r *iptablesRules) readTable(
	ctx context.Context, kernel *iptrestore.Kernel, table string, wanted []plan.Frontend,
) (err error) {
	jumps := slices.DeleteFunc(rules.Jumps(rules.Options{}), func(j iptrestore.Jump) bool {
		return j.From.Table != table
	})
	names, lists := []string{}, []string{rules.NodePorts}
	for _, j := range jumps {
		names, lists = append(names, j.From.Name), append(lists, summarize(j.Rule).target)
	}
	names = append(names, lists...)
	if kernel.Backend() == iptrestore.Legacy { // It can only read a table whole.
		names, err = kernel.Chains(ctx, table)
		if err != nil {
			return err
		}
	}
	if err := r.read(ctx, kernel, table, names); err != nil {
		return err
	}
	for _, j := range jumps {
		// A built-in chain that holds a native nft rule cannot be read.
		present, readable := r.chains[j.From]
		target := summarize(j.Rule).target
		if !readable ||
			slices.ContainsFunc(present, func(rule string) bool { return summarize(rule).target == target }) {
			r.jumps = append(r.jumps, j)
		}
	}
	var next []string
	for _, name := range lists {
		next = append(next, r.index(iptrestore.Chain{Table: table, Name: name}, wanted)...)
	}
	if kernel.Backend() == iptrestore.Legacy {
		return nil
	}
	return r.readBelow(ctx, kernel, table, next)
}

func (r *iptablesRules) read(ctx context.Context, kernel *iptrestore.Kernel, table string, names []string) error {
	chains, err := kernel.Rules(ctx, table, names...)
	for name, texts := range chains {
		r.chains[iptrestore.Chain{Table: table, Name: name}] = texts
	}
	return err
}

// readBelow reads chains and all that they lead to, a level at a time.
func (r *iptablesRules) readBelow(ctx context.Context, kernel *iptrestore.Kernel, table string, names []string) error {
	for asked := map[string]bool{}; len(names) > 0; {
		level := slices.DeleteFunc(names, func(name string) bool {
			_, known := r.chains[iptrestore.Chain{Table: table, Name: name}]
			skip := known || asked[name] || !strings.HasPrefix(name, "KUBE-")
			asked[name] = true
			return skip
		})
		if err := r.read(ctx, kernel, table, level); err != nil {
			return err
		}
		names = nil
		for _, name := range level {
			for _, rule := range r.chains[iptrestore.Chain{Table: table, Name: name}] {
				names = append(names, summarize(rule).target)
			}
		}
	}
	return nil
}

// index files a list's rules by frontend, and returns the targets of the wanted ones.
func (r *iptablesRules) index(chain iptrestore.Chain, wanted []plan.Frontend) (targets []string) {
	if r.lists[chain] != nil {
		return nil
	}
	r.lists[chain] = map[plan.Frontend][]int{}
	for i, rule := range r.chains[chain] {
		s := summarize(rule)
		r.lists[chain][s.frontend] = append(r.lists[chain][s.frontend], i)
		_, found := slices.BinarySearchFunc(wanted, s.frontend, plan.Frontend.Compare)
		if found || wanted == nil || !s.frontend.Addr.IsValid() {
			targets = append(targets, s.target)
		}
	}
	return targets
}

func (r *iptablesRules) frontends(*plan.Plan) (found []plan.Frontend, _ error) {
	for chain, list := range r.lists {
		if chain != (iptrestore.Chain{Table: rules.Filter, Name: rules.NodePorts}) { // It only lets health checks in.
			found = slices.AppendSeq(found, maps.Keys(list))
		}
	}
	return slices.DeleteFunc(found, func(f plan.Frontend) bool { return f.Port == 0 }), nil
}

func (r *iptablesRules) follow(conn plan.Connection) (Fate, error) {
	f := conn.Frontend
	view := func(chain iptrestore.Chain) ([]string, bool) {
		texts, exists := r.chains[chain]
		list, isList := r.lists[chain]
		if !isList {
			return texts, exists
		}
		places := slices.Concat(list[plan.Frontend{}], list[plan.Frontend{Port: f.Port, Protocol: f.Protocol}],
			list[plan.Frontend{Addr: conn.To, Port: f.Port, Protocol: f.Protocol}])
		slices.Sort(places)
		picked := make([]string, len(places))
		for i, place := range places {
			picked[i] = texts[place]
		}
		return picked, true
	}
	result, err := trace.Follow(view, r.jumps, trace.Packet{
		Source: conn.From.Addr, Destination: conn.To, Protocol: f.Protocol, Port: f.Port,
		Interface: conn.From.Interface, FromNode: conn.From.Node, ToNode: r.node.IsLocal(conn.To),
	})
	if len(result.Endpoints) == 0 {
		verdicts := map[string]report.Verdict{"REJECT": report.Rejected, "DROP": report.Dropped}
		return Fate{Verdict: cmp.Or(verdicts[result.Verdict], report.NotAService)}, err
	}
	endpoints := make([]netip.AddrPort, len(result.Endpoints))
	for i, e := range result.Endpoints {
		endpoints[i] = e.Address
	}
	return forwarded(endpoints), err
}
