package fleet

import (
	"context"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/report"
)

// past is an API server whose history and cache a test can age, as a real one
// does only after minutes. Slice a was made at 10 and b at 20; c came at 40 and
// went at 50. The present is 1000.
type past struct {
	compacted, cache uint64
	reads            int
}

func (p *past) read(_ context.Context, options metav1.ListOptions) (state, uint64, error) {
	p.reads++
	at := report.ParseVersion(options.ResourceVersion)
	switch {
	case options.ResourceVersion == "":
		at = 1000
	case at == 0:
		at = p.cache
	case at < p.compacted:
		return nil, 0, apierrors.NewResourceExpired("too old")
	}
	s := state{"a": 10, "b": 20}
	if at >= 40 && at < 50 {
		s["c"] = 40
	}
	return s, at, nil
}

func TestGoal(t *testing.T) {
	for name, c := range map[string]struct {
		past
		reached map[uint64]bool
	}{
		"with history": {past{},
			map[uint64]bool{0: false, 19: false, 20: true, 39: true, 40: false, 49: false, 50: true, 1000: true}},
		"history gone, cache as quiet": {past{compacted: 900, cache: 50},
			map[uint64]bool{20: false, 45: false, 50: true, 900: true}},
		"history gone, cache ahead": {past{compacted: 900, cache: 1001}, map[uint64]bool{50: false, 900: true}},
		"history gone, cache stale": {past{compacted: 900, cache: 45}, map[uint64]bool{45: false, 1000: true}},
	} {
		g := &goal{read: c.read}
		if err := g.set(t.Context()); err != nil {
			t.Fatal(err)
		}
		for version, want := range c.reached {
			if got, err := g.reachedAt(t.Context(), version); got != want || err != nil {
				t.Errorf("%s: at %d got %v, %v; want %v", name, version, got, err, want)
			}
		}
	}
}

func TestGoalBoundsItsReads(t *testing.T) {
	p := &past{cache: 1000}
	g := &goal{read: p.read}
	if err := g.set(t.Context()); err != nil {
		t.Fatal(err)
	}
	for i := range uint64(5000) {
		if _, err := g.reachedAt(t.Context(), i%1000); err != nil {
			t.Fatal(err)
		}
	}
	if want := maxLookups + 2; p.reads != want { // and the present, and the cache
		t.Errorf("%d reads, want %d", p.reads, want)
	}
}
