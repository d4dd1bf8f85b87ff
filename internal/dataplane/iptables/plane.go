package iptables

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// plane is one IP family's rules.
type plane struct {
	dataplane.Config
	features dataplane.Features
	options  rules.Options
	writer   *iptrestore.Writer
	sets     *ipset.Keeper
	rules    *rules.Ruleset // nil before the first write

	// adopted is what an earlier proxy left, from the first write until it is committed.
	adopted     *dataplane.Adopted
	staged      staged
	pace        pace
	search      search
	quarantined quarantine.Records
}

func (p *plane) Features() dataplane.Features { return p.features }

func (p *plane) Findings() <-chan struct{} { return p.writer.Compared() }

func (*plane) Close() {}

func (p *plane) Adopt(ctx context.Context) (dataplane.Adopted, error) {
	if err := p.writer.Load(ctx); err != nil {
		return dataplane.Adopted{}, err
	}
	return p.inKernel(), nil
}

// inKernel reads the rules that the writer last saw, ours or kube-proxy's.
func (p *plane) inKernel() dataplane.Adopted {
	found := dataplane.Adopted{
		Endpoints: map[plan.Frontend][]netip.AddrPort{},
		Rules:     p.writer.ConfirmedCount(rules.NAT) + p.writer.ConfirmedCount(rules.Filter),
	}
	for frontend, chain := range trace.Frontends(p.writer.Confirmed) {
		found.Endpoints[frontend] = trace.Endpoints(p.writer.Confirmed, chain)
	}
	return found
}

// dispatchInKernel returns nat KUBE-SERVICES, whose rules tell which proxy wrote last.
func (p *plane) dispatchInKernel() []string {
	texts, _ := p.writer.Confirmed(iptrestore.Chain{Table: rules.NAT, Name: rules.Services})
	return texts
}

// situation gathers what the schedule needs to know.
func (p *plane) situation() situation {
	s := situation{
		Backlog: p.Queue.Backlog(), started: p.rules != nil, garbage: p.writer.HasGarbage(),
		unfinished: p.rules == nil || p.writer.Dirty() || !p.staged.empty(),
		notBefore:  p.writer.NotBefore(), failing: p.writer.Backoff() > 0,
		searching: p.search.underWay(), blocked: len(p.search.blocking) > 0, returning: p.search.returning,
	}
	for _, q := range p.quarantined {
		if s.quarantineAt.IsZero() || q.RetryAt.Before(s.quarantineAt) {
			s.quarantineAt = q.RetryAt
		}
	}
	return s
}

func (p *plane) Due(now time.Time) (time.Time, bool) {
	next, at := p.pace.next(p.situation(), now)
	return at, next != rest
}

func (p *plane) Write(ctx context.Context) dataplane.Result {
	defer p.lockFree()
	now := time.Now()
	switch next, at := p.pace.next(p.situation(), now); {
	case at.After(now):
	case next == examine:
		return p.withdraw(ctx)
	case next == rewrite:
		return p.rewrite(ctx)
	case next == trial:
		p.tryNext(ctx)
	case next == collect:
		return p.collect(ctx)
	}
	return dataplane.Result{}
}

// lockFree says that no write waits for the xtables lock.
func (p *plane) lockFree() { p.OnLock(nil, p.writer.Backoff()) }

func (p *plane) Check(ctx context.Context, suspicious bool) ([]string, error) {
	if suspicious {
		p.writer.RequestCompare()
	}
	p.sets.Tend(ctx)
	found, err := p.writer.Watch(ctx)
	if len(found) == 0 || p.rules == nil {
		return nil, err
	}
	p.staged.repairing = true
	p.writer.RequestCompare() // Whoever changed one table may have changed another.
	phrases := []string{iptrestore.Summarize(found, func(chain iptrestore.Chain) string {
		if owner := p.rules.Owner(chain.Name); owner != nil {
			return "a chain of Service " + owner.Service.String()
		}
		return ""
	})}
	if slices.ContainsFunc(p.dispatchInKernel(), rules.IsUpstreams) {
		phrases = append(phrases, dataplane.RewrittenByKubeProxy)
	}
	return phrases, err
}
