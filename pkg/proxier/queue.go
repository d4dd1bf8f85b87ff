package proxier

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/report"
)

// queue is one family's work: the names of the Services that changed. Apply
// fills it, and the reconciler empties it.
type queue struct {
	*family
	wake     chan struct{}
	progress atomic.Pointer[progress] // for readers, who never take mu

	// mu guards the fields below. It is never held across a system call.
	mu        sync.Mutex
	cluster   *cluster            // nil until the first complete lists
	addresses []netip.Addr        // the node's own
	ipvsLink  bool                // the kernel takes those on kube-ipvs0 for the node's too
	names     map[model.Name]bool // true until Peek has returned it
	unseen    int                 // how many are true
	review    bool                // the Node or the node's addresses may have changed
	// waiting describes the changes above. taken describes those that are
	// rendered and not yet committed, so a failed write keeps their age.
	waiting, taken tally
	position       position

	// The rest belongs to the loop.
	node *plan.Node // as of the last Take
}

// pending describes some changes that are not yet in the kernel.
type pending struct {
	since            time.Time // of the oldest
	services, slices int
}

// progress is how far a queue has got.
type progress struct {
	pending
	committed report.Versions
}

type tally struct {
	pending
	triggers []int64 // as in model.Change
}

// maxTriggers bounds the samples kept for a metric while writes fail.
const maxTriggers = 10000

// plus adds younger changes.
func (p pending) plus(other pending) pending {
	return pending{cmp.Or(p.since, other.since), p.services + other.services, p.slices + other.slices}
}

func (t *tally) merge(other tally) {
	t.pending = t.plus(other.pending)
	t.triggers = append(t.triggers, other.triggers[:min(len(other.triggers), maxTriggers-len(t.triggers))]...)
}

func newQueue(f *family) *queue {
	q := &queue{family: f, wake: make(chan struct{}, 1), names: map[model.Name]bool{}}
	q.progress.Store(&progress{})
	return q
}

// edit changes the queue, and publishes what is pending.
func (q *queue) edit(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	pending := q.taken.plus(q.waiting.pending)
	if q.cluster != nil {
		q.position.follow(q.cluster.Versions(), pending.since.IsZero())
	}
	q.progress.Store(&progress{pending, q.position.committed})
}

// add takes the cluster after some changes, and notes those of this family.
func (q *queue) add(c *cluster, changes []model.Change, nodeChanged bool) {
	q.edit(func() {
		first := q.cluster == nil
		q.cluster = c
		if first {
			q.balancer.listed(c)
		}
		if first || nodeChanged {
			q.askForReview()
		}
		if first || q.state().unavailable != "" {
			return // The first write covers every Service anyway.
		}
		for _, change := range changes {
			if slices.Contains(change.Families, q.name) {
				q.note(change)
			}
		}
	})
}

// requeue makes the loop look at Services whose objects have not changed.
func (q *queue) requeue(names []model.Name) {
	q.edit(func() {
		if q.cluster == nil { // The first write covers them.
			return
		}
		for _, name := range names {
			q.note(model.Change{Service: name, Endpoints: true})
		}
	})
}

func (q *queue) setAddresses(addresses []netip.Addr, ipvsLink bool) {
	q.edit(func() {
		if q.cluster != nil && (!slices.Equal(addresses, q.addresses) || ipvsLink != q.ipvsLink) {
			q.askForReview()
		}
		q.addresses, q.ipvsLink = addresses, ipvsLink
	})
}

func (q *queue) note(c model.Change) {
	if !q.names[c.Service] {
		q.names[c.Service], q.unseen = true, q.unseen+1
	}
	t := tally{pending: pending{since: time.Now(), services: 1}}
	if c.Endpoints {
		t.services, t.slices = 0, 1
	}
	if c.Triggered > q.proxier.started.UnixNano() {
		t.triggers = []int64{c.Triggered}
	}
	q.queued(t)
}

func (q *queue) askForReview() {
	q.review = true
	q.queued(tally{pending: pending{since: time.Now()}})
}

func (q *queue) queued(t tally) {
	q.waiting.merge(t)
	q.proxier.metrics.LastQueued.WithLabelValues(string(q.name)).SetToCurrentTime()
	wakeup.Send(q.wake)
}

// restartClock is for a family that has become available: nothing was late before.
func (q *queue) restartClock() {
	q.edit(func() {
		if q.review {
			q.waiting.since = time.Now()
		}
	})
}

// repairing counts missing rules against health, until the next commit.
func (q *queue) repairing() {
	q.edit(func() { q.taken.since = cmp.Or(q.taken.since, q.waiting.since, time.Now()) })
}

// committed ends what Take began, and returns the triggers of those changes.
func (q *queue) committed(partial bool) (triggers []int64) {
	q.edit(func() {
		triggers, q.taken = q.taken.triggers, tally{}
		q.position.commit(partial)
	})
	return triggers
}

func (q *queue) Changed() <-chan struct{} { return q.wake }

func (q *queue) Backlog() reconciler.Backlog {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.balancer.awaited.Load() {
		return reconciler.Backlog{}
	}
	return reconciler.Backlog{Services: len(q.names) > 0, Unseen: q.unseen > 0, Node: q.review}
}

func (q *queue) Peek() []reconciler.Service {
	q.mu.Lock()
	c, health, names := q.cluster, q.proxier.health.Snapshot(), make([]model.Name, 0, q.unseen)
	for name, unseen := range q.names {
		if unseen {
			names, q.names[name] = append(names, name), false
		}
	}
	q.unseen = 0
	q.mu.Unlock()
	return q.resolveAll(c, health, slices.Values(names))
}

func (q *queue) Take() reconciler.Batch {
	q.mu.Lock()
	c, names, addresses, ipvsLink := q.cluster, q.names, q.addresses, q.ipvsLink
	health := q.proxier.health.Snapshot()
	q.taken.merge(q.waiting)
	q.position.taken = c.Versions()
	q.names, q.unseen, q.review, q.waiting = map[model.Name]bool{}, 0, false, tally{}
	q.mu.Unlock()

	node := q.proxier.settings.planner.Node(q.name, c.lastNode, addresses)
	node.ServiceCIDRs = model.PrefixesOf(c.ServiceCIDRs(), q.name)
	node.APIServers = c.APIServers()
	node.Cluster = c.NodeAddresses()
	if ipvsLink { // "Any local address" would serve NodePorts on the Services' addresses.
		node.ListNodePorts()
	}
	full := q.node == nil || node.Viewpoint != q.node.Viewpoint
	q.node = &node
	if full {
		for name := range c.Names() {
			names[name] = true
		}
	}
	return reconciler.Batch{Node: node, Services: q.resolveAll(c, health, maps.Keys(names)), Full: full}
}

func (q *queue) Current(name model.Name) *model.Resolved {
	q.mu.Lock()
	c, health := q.cluster, q.proxier.health.Snapshot()
	q.mu.Unlock()
	return q.resolve(c, name, q.node.Viewpoint, health)
}

func (q *queue) resolveAll(c *cluster, health liveness.Snapshot, names iter.Seq[model.Name]) []reconciler.Service {
	var services []reconciler.Service
	for name := range names {
		services = append(services,
			reconciler.Service{Name: name, Resolved: q.resolve(c, name, q.node.Viewpoint, health)})
	}
	return services
}

// resolve returns a Service as this node serves it, or nil.
func (f *family) resolve(c *cluster, name model.Name, v model.Viewpoint, health liveness.Snapshot) *model.Resolved {
	s, entry := f.proxier.settings, c.Entry(name)
	r := s.planner.Resolve(entry, v, entry.Ejections(health, s.probed[name]))
	if r != nil && r.Service.AffinitySeconds > 0 && f.state().features.AffinityByHash {
		r = r.WithoutAffinity()
		r.Scheduler = model.SourceHash
		r.Weigh(model.Observed{})
	}
	if r != nil {
		f.share(r)
	}
	return r
}
