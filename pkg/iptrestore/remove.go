package iptrestore

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"time"
)

// RemoveAll deletes the jumps into Owned chains, and then those chains.
func (w *Writer) RemoveAll(ctx context.Context) error {
	w.stopScan()
	jumps := w.config.Jumps
	w.config.Jumps = nil
	clear(w.missing)
	for chain := range w.want {
		w.Delete(chain)
	}
	if err := w.Load(ctx); err != nil {
		return err
	}
	if err := w.kernel.DeleteJumps(filter(jumps, func(j Jump) bool {
		_, exists := w.have[j.target()]
		return exists
	})...); err != nil {
		return err
	}
	for w.garbage.collectable() {
		if err := w.Collect(ctx); err != nil {
			return err
		}
	}
	if len(w.garbage.pinned) > 0 {
		return fmt.Errorf("other programs' rules still jump to %v",
			slices.SortedFunc(maps.Keys(w.garbage.pinned), compareChains))
	}
	return nil
}

// noSuchRule has the words of each backend and version for a rule or a chain that is not there.
var noSuchRule = regexp.MustCompile(`Bad rule \(does a|No chain/target/match|No such file or directory|does not exist`)

// DeleteJumps deletes every copy of each jump, whose target must exist. On legacy
// it waits up to a minute for the xtables lock.
func (k *Kernel) DeleteJumps(jumps ...Jump) error {
	for _, j := range jumps {
		args := append([]string{"-w", "60", "-t", j.From.Table, "-D", j.From.Name}, SplitRule(j.Rule)...)
		var err error
		for err == nil { // Until no copy is left.
			_, err = command{path: k.iptables, args: args, timeout: time.Minute + readTimeout}.run(context.Background())
		}
		if CauseOf(err) != CauseRejected || !noSuchRule.MatchString(err.Error()) {
			return fmt.Errorf("delete the jump from %v to %s: %w", j.From, j.target().Name, err)
		}
	}
	return nil
}
