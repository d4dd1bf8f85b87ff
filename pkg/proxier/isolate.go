package proxier

import (
	"context"
	"errors"
	"slices"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// isolate finds the Services that made the kernel reject a write, and sets them
// aside. It reports whether it found any.
func (f *family) isolate(ctx context.Context, rejection error) bool {
	if f.rules == nil || f.tryHarmless(ctx) != nil { // That also reads the kernel again.
		return false
	}
	// A first rejection may be the work of a flush, which the retry repairs.
	failure, _ := errors.AsType[*iptrestore.Error](rejection)
	again := f.staged.rejected != nil && f.staged.rejected.Chain == failure.Chain
	f.staged.rejected = failure

	suspects, guilty := f.suspects(again), map[model.Name]error{}
	if len(suspects) == 0 {
		return false
	}
	if err := f.bisect(ctx, suspects, guilty); err != nil {
		klog.FromContext(ctx).V(2).Info("Gave up the search for a rejected Service", "err", err)
	} else if again && len(guilty) == 0 {
		// The rules are fine anywhere but in their own chain.
		if name, _, ok := f.rules.Owner(failure.Chain); ok && slices.Contains(suspects, name) {
			guilty[name] = rejection
		}
	}
	f.rendering.Lock()
	defer f.rendering.Unlock()
	for name, cause := range guilty {
		f.setAside(ctx, name, cause)
	}
	f.publishQuarantine()
	return len(guilty) > 0
}

// suspects returns the Services with new rules, and with repairs also those whose
// old rules the kernel has lost: it may no longer take them.
func (f *family) suspects(repairs bool) []model.Name {
	var names []model.Name
	if repairs {
		names = f.rules.Differing(f.writer.Confirmed)
	}
	for name, s := range f.staged.services {
		if s.rewritten {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, model.CompareNames)
	return slices.Compact(names)
}

// bisect adds to guilty each Service that fails alone while a harmless one passes.
func (f *family) bisect(ctx context.Context, suspects []model.Name, guilty map[model.Name]error) error {
	chains := map[iptrestore.Chain][]string{}
	for _, name := range suspects {
		for chain, texts := range f.around.options.Standalone(f.rules.Get(name)) {
			chains[chain] = append(chains[chain], texts...)
		}
	}
	err := f.writer.Try(ctx, chains)
	if iptrestore.CauseOf(err) != iptrestore.CauseRejected {
		return err
	}
	if half := len(suspects) / 2; half > 0 {
		if err := f.bisect(ctx, suspects[:half], guilty); err != nil {
			return err
		}
		return f.bisect(ctx, suspects[half:], guilty)
	}
	// Once more, so that a failure that comes and goes blames nobody.
	if err := f.tryHarmless(ctx); err != nil {
		return err
	}
	if err = f.writer.Try(ctx, chains); iptrestore.CauseOf(err) != iptrestore.CauseRejected {
		return err
	}
	guilty[suspects[0]] = err
	return nil
}

// tryHarmless fails if the fault is not in any Service's rules.
func (f *family) tryHarmless(ctx context.Context) error {
	return f.writer.Try(ctx, map[iptrestore.Chain][]string{
		{Table: rules.NAT, Name: rules.Services}:    {"-p tcp -j DNAT --to-destination :1"},
		{Table: rules.Filter, Name: rules.Services}: {"-p tcp -j REJECT --reject-with tcp-reset"},
	})
}
