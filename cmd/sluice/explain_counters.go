package main

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

const countersTimeout = 10 * time.Second

// ruleTable names one table of the kernel.
type ruleTable struct {
	family ipfamily.Family
	name   string
}

// addCounters reads the counters of the rules on the paths. The command does
// this itself so that the daemon never waits for a question's iptables run.
// What goes wrong becomes a note, as the rest of the answer still holds.
func addCounters(ctx context.Context, e *report.Explanation) {
	if e.Backend == nftables.Name {
		addElementCounters(e)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, countersTimeout)
	defer cancel()
	tables := map[ruleTable][]*report.Rule{}
	for _, f := range e.Frontends {
		for i, rule := range f.Rules {
			table := ruleTable{ipfamily.Family(f.Family), rule.Table}
			tables[table] = append(tables[table], &f.Rules[i])
		}
	}
	complete := true
	for table, rules := range tables {
		chains, err := readCounters(ctx, iptrestore.Backend(e.Backend), table, rules)
		if err != nil {
			e.Notes = append(e.Notes, fmt.Sprint("cannot read the packet counters: ", err))
			return
		}
		for _, rule := range rules {
			rule.Counters = countersOf(rule, chains[rule.Chain])
			complete = complete && rule.Counters != nil
		}
	}
	if !complete {
		e.Notes = append(e.Notes, "rules without a counter are not in the kernel as shown: a write is pending, "+
			"another program changed them, or this is not the daemon's network namespace")
	}
}

// addElementCounters is for nftables, where rules are shared. What counts there is
// the frontend's element in a map, shown as a chain with "@" and the map's name.
func addElementCounters(e *report.Explanation) {
	for _, f := range e.Frontends {
		i := slices.IndexFunc(f.Rules, func(r report.Rule) bool { return strings.HasPrefix(r.Chain, "@") })
		if i < 0 {
			continue
		}
		frontend := plan.Frontend{Addr: f.Address, Port: f.Port, Protocol: model.ParseProtocol(f.Protocol)}
		if f.Kind == report.NodePort {
			frontend.Addr = netip.Addr{}
		}
		var err error
		f.Rules[i].Counters, err = nftables.Counters(ipfamily.Family(f.Family), frontend)
		if err != nil {
			e.Notes = append(e.Notes, fmt.Sprint("cannot read the packet counters: ", err))
			return
		}
	}
}

func readCounters(ctx context.Context, backend iptrestore.Backend, table ruleTable,
	rules []*report.Rule) (map[string][]iptrestore.CountedRule, error) {
	kernel, err := iptrestore.Open(ctx, backend, table.family)
	if err != nil {
		return nil, err
	}
	var chains []string
	for _, rule := range rules {
		chains = append(chains, rule.Chain)
	}
	slices.Sort(chains)
	return kernel.Counters(ctx, table.name, slices.Compact(chains)...)
}

// countersOf finds a rule by its text, since a withdrawn rule or another
// program's may have shifted it. Of equal rules, the one in its place counts.
func countersOf(rule *report.Rule, chain []iptrestore.CountedRule) *report.Counters {
	i := rule.Index - 1
	if i < 0 || i >= len(chain) || chain[i].Rule != rule.Text {
		i = slices.IndexFunc(chain, func(r iptrestore.CountedRule) bool { return r.Rule == rule.Text })
	}
	if i < 0 {
		return nil
	}
	return &report.Counters{Packets: chain[i].Packets, Bytes: chain[i].Bytes}
}
