// Package bench measures proxies from outside: it writes to a real API server,
// and watches real connections and /proc. Call lab.Enter first.
package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

// The two measurements that are no step of a session.
const (
	measureStart   = "start"
	measureConnect = "connect"
)

// A step is a measurement, or a part of one.
type step struct {
	name    string
	run     func(*session, context.Context) error
	applies func(*session) bool // Nil means always.
}

// steps run in this order on a started proxy. Those that leave marks on its
// memory or on the API server come last.
var steps = []step{
	{"change", (*session).measureChanges, nil},
	{"churn", (*session).measureChurn, nil},
	{"memory", (*session).measureMemory, nil},
	{"restart", (*session).measureRestarts, nil},
	{"memory", (*session).measurePeak, nil},
	{"idle", (*session).measureIdle, nil},
	{"explain", (*session).measureExplain, (*session).isSluice},
	{"roll", (*session).measureRoll, func(s *session) bool { return len(s.data.Services[0].Slices) > 1 }},
	{"lock", (*session).measureLock, func(s *session) bool { return s.proxy.Mode == modeLegacy }},
	{"conntrack", (*session).measureConntrack, nil},
	{"balance", (*session).measureBalance, (*session).balances},
	{"api", (*session).measureAPI, nil},
}

// ownNodeSteps need no started proxy: each begins on a node of its own.
var ownNodeSteps = []step{
	{"takeover", (*session).measureTakeover, nil},
	{"compare", (*session).measureCompare, (*session).isSluice},
	{"stalls", (*session).measureStalls, (*session).isSluice},
	{"affinity", (*session).measureAffinity, nil},
	{"repair", (*session).measureRepairs, (*session).isSluice},
	{"events", (*session).measureEvents, func(s *session) bool { return s.proxy.Mode == modeNFTables }},
}

func (s *session) isSluice() bool { return lab.IsSluice(s.proxy.Binary) }

// Measurements lists the names that Options.Measurements takes.
func Measurements() []string {
	names := []string{measureStart}
	for _, s := range slices.Concat(steps, ownNodeSteps) {
		if !slices.Contains(names, s.name) {
			names = append(names, s.name)
		}
	}
	return append(names, measureConnect)
}

// Bench is one run of the harness.
type Bench struct {
	Options
	// Record gets each figure as soon as it is known, and Logf the progress.
	Record func(results.Figure)
	Logf   func(format string, args ...any)

	kept []keptNode
}

// Run measures every proxy on every profile, one at a time. A proxy that is
// too slow gives a figure that says so. One that fails gives an error, after
// the others have had their turn.
func (b *Bench) Run(ctx context.Context) error {
	if err := errors.Join(b.Validate(), usage.Supported()); err != nil {
		return err
	}
	defer func() {
		for _, k := range b.kept {
			k.node.close()
		}
	}()
	var errs []error
	for _, profile := range b.Profiles {
		if err := b.runProfile(ctx, profile); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			errs = append(errs, fmt.Errorf("profile %s: %w", profile, err))
		}
	}
	return errors.Join(append(errs, b.measureConnects(ctx))...)
}

func (b *Bench) runProfile(ctx context.Context, profile dataset.Profile) error {
	loaded, err := b.loadedEtcd(ctx, profile)
	if err != nil || len(b.Proxies) == 0 {
		return err
	}
	b.Logf("%s: starting the API server", profile)
	api, err := startAPI(ctx, loaded)
	if err != nil {
		return err
	}
	defer api.close()
	var errs []error
	for _, proxy := range b.Proxies {
		if err := api.undoChanges(ctx); err != nil {
			return errors.Join(append(errs, err)...)
		}
		s := &session{Bench: b, profile: profile, proxy: proxy, api: api, data: dataset.Generate(profile)}
		if err := s.run(ctx); err != nil {
			s.logf("failed: %v", err)
			errs = append(errs, fmt.Errorf("%s: %w", proxy.Name, err))
		}
		if ctx.Err() != nil {
			break
		}
	}
	return errors.Join(errs...)
}

// settle waits for the machine to finish what came before, such as the API
// server's start or the kernel's removal of a namespace full of rules.
func (b *Bench) settle(ctx context.Context) error {
	const idleCores = 0.25
	for start := time.Now(); b.Settle > 0 && ctx.Err() == nil; {
		load, err := usage.MachineLoad(300 * time.Millisecond)
		if err != nil || load < idleCores {
			return err
		}
		if time.Since(start) > b.Settle {
			b.Logf("warning: other work keeps %.1f cores busy, which distorts the figures", load)
			break
		}
	}
	return context.Cause(ctx)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return context.Cause(ctx)
}
