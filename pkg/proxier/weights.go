package proxier

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
)

const (
	// warmingNeed is the need of one step of a slow start, beside model.Resolved.Imbalance.
	warmingNeed = 10
	// One write takes so many Services' weights at most, since changes wait for it. Where
	// a write costs by the size of the table, a small one would be no quicker.
	smallBatch, largeBatch = 64, 2000
)

// weightQueue has the Services of a family whose objects are as written, but whose
// weights are not. It is a reconciler.WeightQueue.
type weightQueue struct {
	family *family
	mu     sync.Mutex
	needs  map[model.Name]need
}

// need says how much a Service needs new weights, for each of the two reasons.
type need struct{ warming, imbalance float64 }

func (q *weightQueue) edit(name model.Name, change func(*need)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n, idle := q.needs[name], len(q.needs) == 0
	change(&n)
	if n == (need{}) {
		delete(q.needs, name)
		return
	}
	q.needs[name] = n
	if idle {
		wakeup.Send(q.family.queue.wake)
	}
}

// warmed takes the Services, of any family, of which some endpoint has become warmer.
func (q *weightQueue) warmed(names []model.Name) {
	s, c := q.family.state(), q.family.proxier.cluster.Load()
	for _, name := range names {
		if s.unavailable == "" && c.Entry(name).Service.InFamily(q.family.name) {
			q.edit(name, func(n *need) { n.warming += warmingNeed })
		}
	}
}

func (q *weightQueue) Pending() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.needs) > 0
}

// Take returns the neediest. It leaves out those that have changed, since their write brings new weights too.
func (q *weightQueue) Take() []reconciler.Service {
	limit, changes := largeBatch, q.family.queue
	if q.family.state().features.CheapChanges {
		limit = smallBatch
	}
	names := q.neediest(limit)
	changes.mu.Lock()
	c, health := changes.cluster, q.family.proxier.health.Snapshot()
	names = slices.DeleteFunc(names, func(name model.Name) bool {
		_, changed := changes.names[name]
		return changed
	})
	changes.mu.Unlock()
	return changes.resolveAll(c, health, slices.Values(names))
}

func (q *weightQueue) neediest(limit int) (names []model.Name) {
	q.mu.Lock()
	defer q.mu.Unlock()
	least := 0.0
	if len(q.needs) > limit {
		sizes := make([]float64, 0, len(q.needs))
		for n := range maps.Values(q.needs) {
			sizes = append(sizes, n.warming+n.imbalance)
		}
		slices.SortFunc(sizes, func(a, b float64) int { return cmp.Compare(b, a) })
		least = sizes[limit-1]
	}
	var ties []model.Name
	for name, n := range q.needs {
		if size := n.warming + n.imbalance; size > least {
			names = append(names, name)
		} else if size == least && len(ties) < limit {
			ties = append(ties, name)
		}
	}
	names = append(names, ties[:min(len(ties), limit-len(names))]...)
	for _, name := range names {
		delete(q.needs, name)
	}
	return names
}

// observed returns what this node knows of a Service's endpoints.
func (f *family) observed(r *model.Resolved) (o model.Observed) {
	if r.Service.SlowStart > 0 {
		o.Warmth = f.proxier.warmups.of(r.Service.Name)
	}
	if r.Scheduler == model.LeastConnection {
		o.Load = f.balancer.loads.Of
	}
	return o
}

// share completes a Service that was just resolved, with what depends on more than the objects.
func (f *family) share(r *model.Resolved) {
	commit := f.state().commit
	if r.Observes() {
		r.Weigh(f.observed(r))
	}
	if r.Scheduler == model.RoundRobin && commit != nil {
		r.TurnAfter(commit.Plan.Service(r.Service.Name), f.state().features.KeepsCount)
	}
}
