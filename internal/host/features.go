package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// feature is a match or target, with a rule that uses it.
type feature struct {
	name, rule string
	// lack and consequence are set if the rules can do without it.
	lack        func(*rules.Lacks)
	consequence string
}

func features(family ipfamily.Family) []feature {
	return []feature{
		{name: "conntrack", rule: "-m conntrack --ctstate NEW"},
		{name: "addrtype", rule: "-m addrtype --dst-type LOCAL"},
		{name: "mark", rule: "-m mark --mark 0x1/0x1 -j MARK --set-xmark 0x1/0x1"},
		{name: "DNAT", rule: "-p tcp -m tcp --dport 1 -j DNAT --to-destination :1"},
		{name: "MASQUERADE", rule: "-j MASQUERADE"},
		{name: "REJECT", rule: "-p tcp -j REJECT --reject-with tcp-reset"},
		{"recent", "-m recent --set --name probe", func(l *rules.Lacks) { l.Recent = true }, "Services work without ClientIP affinity"},
		{"statistic", "-m statistic --mode random --probability 0.5", func(l *rules.Lacks) { l.Statistic = true }, "each Service port uses only one of its endpoints"},
		{"comment", "-m comment --comment probe", func(l *rules.Lacks) { l.Comment = true }, "rules carry no Service names"},
		{"random-fully", "-j MASQUERADE --random-fully", func(l *rules.Lacks) { l.RandomFully = true }, "masqueraded connections that start together may collide on a source port"},
		{"bpf", rules.HairpinMatch(family), func(l *rules.Lacks) { l.BPF = true }, "each endpoint needs a chain of its own, which makes writes slower"},
		{"multiport", "-p tcp -m multiport --dports 1:2", func(l *rules.Lacks) { l.Multiport = true }, "a new connection passes the rules of all ports of its address in turn"},
	}
}

// Features probes the matches and targets that the rules use. It returns what
// they must do without, or an error if a feature is missing that they need.
//
// It commits nothing and takes no lock, but on legacy it makes the kernel
// create an empty filter table if there is none. That table is also the one
// asked about nat's targets: a legacy test reads the table, and nat may be huge.
func Features(ctx context.Context, kernel *iptrestore.Kernel) (rules.Lacks, []report.Degradation, error) {
	var lacks rules.Lacks
	var degraded []report.Degradation
	features := features(kernel.Family())
	all := make([]string, len(features))
	for i, f := range features {
		all[i] = f.rule
	}
	if err := kernel.Supports(ctx, rules.Filter, all...); !errors.Is(err, iptrestore.ErrUnsupported) {
		return lacks, nil, err
	}
	for _, f := range features {
		switch err := kernel.Supports(ctx, rules.Filter, f.rule); {
		case err == nil:
		case f.lack == nil || !errors.Is(err, iptrestore.ErrUnsupported):
			return lacks, degraded, fmt.Errorf("the iptables extension %s is needed: %w", f.name, err)
		default:
			f.lack(&lacks)
			degraded = append(degraded, report.Degradation{Family: string(kernel.Family()), Feature: f.name, Consequence: f.consequence})
		}
	}
	return lacks, degraded, nil
}

// StartAccounting creates the nfacct objects that rules.Options.Accounting
// needs, and reports whether the kernel can count in them.
func StartAccounting(ctx context.Context, kernel *iptrestore.Kernel) bool {
	return ensureCounter(rules.InvalidCounter) == nil && ensureCounter(rules.LocalhostCounter) == nil &&
		kernel.Supports(ctx, rules.Filter, "-m nfacct --nfacct-name "+rules.InvalidCounter) == nil
}
