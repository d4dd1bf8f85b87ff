package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/coreos/go-iptables/iptables"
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

// DeleteJumps deletes every copy of each jump, whose target must exist. On legacy
// it waits for the xtables lock.
func (k *Kernel) DeleteJumps(jumps ...Jump) error {
	tool, err := k.tool()
	if err != nil {
		return err
	}
	for _, j := range jumps {
		words := SplitRule(j.Rule)
		for err = nil; err == nil; { // Until no copy is left.
			err = tool.Delete(j.From.Table, j.From.Name, words...)
		}
		if e, ok := errors.AsType[*iptables.Error](err); !ok || !e.IsNotExist() {
			return fmt.Errorf("delete the jump from %v to %s: %w", j.From, j.target().Name, err)
		}
	}
	return nil
}
