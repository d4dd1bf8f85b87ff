package rules

import (
	"maps"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// On iptables-legacy each write replaces the whole table, and so starts every round-robin
// count again. A Service with few connections between two writes would send them all to
// its first few endpoints. So each write moves the start of some other Services too.

// shiftedRules is about how many rules that may add to a write.
const shiftedRules = 2000

// turns has the Services whose rules count.
type turns struct {
	shifts map[model.Name]model.Turn // added to each port's own Turn
	due    []model.Name              // those that this round has yet to shift
}

// follow takes a Service that may be nil, and returns its shift.
func (t *turns) follow(name model.Name, r *model.Resolved) model.Turn {
	if countingRules(r) == 0 {
		delete(t.shifts, name)
		return 0
	}
	shift := t.shifts[name]
	t.shifts[name] = shift
	return shift
}

// countingRules returns how many rules of a Service, which may be nil, take turns.
func countingRules(r *model.Resolved) (rules int) {
	if r == nil || r.Scheduler != model.RoundRobin {
		return 0
	}
	for i := range r.Ports {
		p := &r.Ports[i]
		if n := len(p.Cluster); n > 1 && n <= maxFlat && p.ClusterWeights == nil {
			rules += n
		}
		if n := len(p.Local); n > 1 && n <= maxFlat && p.LocalWeights == nil {
			rules += n
		}
	}
	return rules
}

// ShiftTurns has the next few round-robin Services start at another endpoint, apart
// from those that have just changed. It returns their chains.
func (r *Ruleset) ShiftTurns(changed map[model.Name]bool) []iptrestore.Chain {
	t := &r.turns
	if len(t.due) == 0 {
		t.due = slices.Collect(maps.Keys(t.shifts))
	}
	for room := shiftedRules; room > 0 && len(t.due) > 0; t.due = t.due[1:] {
		name := t.due[0]
		if _, counts := t.shifts[name]; counts && !changed[name] {
			t.shifts[name]++
			r.Set(name, r.Get(name))
			room -= countingRules(r.Get(name).base)
		}
	}
	return r.takeChanged()
}
