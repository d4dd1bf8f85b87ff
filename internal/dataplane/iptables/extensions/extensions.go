// Package extensions finds out which matches and targets of iptables the kernel has.
package extensions

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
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
	all := []feature{
		{name: "conntrack", rule: "-m conntrack --ctstate NEW"},
		{name: "addrtype", rule: "-m addrtype --dst-type LOCAL"},
		{name: "mark", rule: "-m mark --mark 0x1/0x1 -j MARK --set-xmark 0x1/0x1"},
		{name: "DNAT", rule: "-p tcp -m tcp --dport 1 -j DNAT --to-destination :1"},
		{name: "MASQUERADE", rule: "-j MASQUERADE"},
		{name: "REJECT", rule: "-p tcp -j REJECT --reject-with tcp-reset"},
		{"recent", "-m recent --set --name probe", func(l *rules.Lacks) { l.Recent = true },
			"Services work without ClientIP affinity"},
		{"statistic", "-m statistic --mode random --probability 0.5", func(l *rules.Lacks) { l.Statistic = true },
			"each Service port uses only one of its endpoints"},
		{"comment", "-m comment --comment probe", func(l *rules.Lacks) { l.Comment = true },
			"rules carry no Service names"},
		{"random-fully", "-j MASQUERADE --random-fully", func(l *rules.Lacks) { l.RandomFully = true },
			"masqueraded connections that start together may collide on a source port"},
		{"bpf", rules.HairpinMatch(family), func(l *rules.Lacks) { l.BPF = true },
			"each endpoint needs a chain of its own, which makes writes slower, and IPv6 has no source-hash"},
		{"multiport", "-p tcp -m multiport --dports 1:2", func(l *rules.Lacks) { l.Multiport = true },
			"a new connection passes the rules of all ports of its address in turn"},
	}
	if family == ipfamily.IPv4 {
		all = append(all, feature{
			"cluster", "-m cluster --cluster-local-nodemask 1 --cluster-total-nodes 2 --cluster-hash-seed 1",
			func(l *rules.Lacks) { l.Cluster = true },
			"source-hash needs the bpf match, takes more memory, and picks other endpoints than on nodes with it",
		})
	} else {
		all = append(all, feature{
			"connlabel", rules.WonMatch + "--set", func(l *rules.Lacks) { l.Labels = true },
			"source-hash takes about 6 kB of kernel memory for each rule, and makes writes slower",
		})
	}
	return all
}

// Probe tries the matches and targets that the rules use. It returns what
// they must do without, or an error if a feature is missing that they need.
//
// It commits nothing and takes no lock, but on legacy it makes the kernel
// create an empty filter table if there is none. That table is also the one
// asked about nat's targets: a legacy test reads the table, and nat may be huge.
func Probe(ctx context.Context, kernel *iptrestore.Kernel) (rules.Lacks, []report.Degradation, error) {
	var lacks rules.Lacks
	var degraded []report.Degradation
	features := features(kernel.Family())
	all := make([]string, len(features))
	for i, f := range features {
		all[i] = f.rule
	}
	degrade := func(name, consequence string) {
		degraded = append(degraded,
			report.Degradation{Family: string(kernel.Family()), Feature: name, Consequence: consequence})
	}
	switch err := kernel.Supports(ctx, rules.Filter, all...); {
	case err == nil:
		features = nil
	case !errors.Is(err, iptrestore.ErrUnsupported):
		return lacks, nil, err
	}
	for _, f := range features {
		switch err := probe(ctx, kernel, rules.Filter, f.rule); {
		case err == nil:
		case !errors.Is(err, iptrestore.ErrUnsupported):
			return lacks, degraded, fmt.Errorf("look for the iptables extension %s: %w", f.name, err)
		case f.lack == nil:
			return lacks, degraded, fmt.Errorf("the iptables extension %s is needed: %w", f.name, err)
		default:
			f.lack(&lacks)
			degrade(f.name, f.consequence)
		}
	}
	hasSets, err := hasIPSets(ctx, kernel)
	if err != nil {
		return lacks, degraded, fmt.Errorf("look for ipset: %w", err)
	}
	lacks.IPSet = !hasSets
	if lacks.IPSet {
		degrade("set", "ClientIP affinity holds only about 100 clients of each endpoint")
	}
	return lacks, degraded, nil
}

// probe is Kernel.Supports, but believes a no only the second time: iptables says
// the same when a module fails to load just once.
func probe(ctx context.Context, kernel *iptrestore.Kernel, table string, texts ...string) error {
	const pause = 100 * time.Millisecond
	if err := kernel.Supports(ctx, table, texts...); !errors.Is(err, iptrestore.ErrUnsupported) {
		return err
	}
	time.Sleep(pause)
	return kernel.Supports(ctx, table, texts...)
}

// Has reports whether the kernel has a table, and the matches and targets of some
// rules. It fails if it cannot tell.
func Has(ctx context.Context, kernel *iptrestore.Kernel, table string, texts ...string) (bool, error) {
	err := probe(ctx, kernel, table, texts...)
	if errors.Is(err, iptrestore.ErrUnsupported) {
		return false, nil
	}
	return err == nil, err
}

// hasIPSets creates no set. An iptables that gets as far as missing one has all that it takes.
func hasIPSets(ctx context.Context, kernel *iptrestore.Kernel) (bool, error) {
	for _, rule := range []string{"-m set --match-set SLUICE-PROBE src", "-j SET --add-set SLUICE-PROBE src --exist"} {
		if has, err := Has(ctx, kernel, rules.Filter, rule); !has && !iptrestore.MissingSet(err) {
			return false, err
		}
	}
	return ipset.Supported(kernel.Family())
}

// StartAccounting creates the nfacct objects that rules.Options.Accounting
// needs, and reports whether the kernel can count in them.
func StartAccounting(ctx context.Context, kernel *iptrestore.Kernel) (bool, error) {
	for _, name := range []string{rules.InvalidCounter, rules.LocalhostCounter} {
		if err := host.EnsureCounter(name); nfnetlink.Absent(err) || errors.Is(err, fs.ErrPermission) {
			return false, nil
		} else if err != nil {
			return false, fmt.Errorf("create the nfacct object %s: %w", name, err)
		}
	}
	return Has(ctx, kernel, rules.Filter, "-m nfacct --nfacct-name "+rules.InvalidCounter)
}
