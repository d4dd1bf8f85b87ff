package proxier

import (
	"reflect"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// queue is one family's work. Proxier.mu guards it.
type queue struct {
	names  map[model.Name]bool // true until looked at for a withdrawal
	fresh  int                 // how many are true
	review bool                // the Node or the node's addresses may have changed

	// waiting describes the changes above. taken describes those that are
	// rendered and not yet committed, so a failed write keeps their age.
	waiting, taken tally
}

type tally struct {
	since            time.Time
	services, slices int
	triggers         []int64
}

// maxTriggers bounds the samples kept for a metric while writes fail.
const maxTriggers = 10000

func (t *tally) merge(other tally) {
	if t.since.IsZero() {
		t.since = other.since
	}
	t.services, t.slices = t.services+other.services, t.slices+other.slices
	t.triggers = append(t.triggers, other.triggers[:min(len(other.triggers), maxTriggers-len(t.triggers))]...)
}

// oldest returns when the oldest unwritten change came, or the zero time.
func (q *queue) oldest() time.Time {
	if q.taken.since.IsZero() {
		return q.waiting.since
	}
	return q.taken.since
}

// enqueue notes the changes that concern the family. It needs Proxier.mu.
func (f *family) enqueue(changes []model.Change) {
	if f.shared.unavailable != "" {
		return // Its first write will cover every Service.
	}
	q := &f.queue
	for _, c := range changes {
		if !slices.Contains(c.Families, f.name) {
			continue
		}
		if !q.names[c.Service] {
			q.names[c.Service], q.fresh = true, q.fresh+1
		}
		t := tally{since: time.Now(), services: 1}
		if c.Endpoints {
			t.services, t.slices = 0, 1
		}
		if c.Triggered > f.proxier.started.UnixNano() {
			t.triggers = []int64{c.Triggered}
		}
		f.queued(t)
	}
}

// enqueueReview asks for a look at the surroundings. It needs Proxier.mu.
func (f *family) enqueueReview() {
	f.queue.review = true
	f.queued(tally{since: time.Now()})
}

func (f *family) queued(t tally) {
	f.queue.waiting.merge(t)
	f.proxier.metrics.LastQueued.WithLabelValues(f.label).SetToCurrentTime()
	signal(f.wake)
}

// requeue makes the loop look at a Service whose objects have not changed.
func (f *family) requeue(name model.Name) {
	f.proxier.mu.Lock()
	defer f.proxier.mu.Unlock()
	f.enqueue([]model.Change{{Service: name, Families: ipfamily.All(), Endpoints: true}})
}

// pending reports whether changes wait to be rendered.
func (f *family) pending() bool {
	f.proxier.mu.Lock()
	defer f.proxier.mu.Unlock()
	return len(f.queue.names) > 0 || f.queue.review
}

// work is a Service to render, as it was at one moment.
type work struct {
	name model.Name
	model.Entry
}

// takeFresh returns the Services that changed since its last call. They stay queued.
func (f *family) takeFresh() []work {
	p, q := f.proxier, &f.queue
	p.mu.Lock()
	defer p.mu.Unlock()
	list := make([]work, 0, q.fresh)
	for name, fresh := range q.names {
		if fresh {
			list, q.names[name] = append(list, work{name, p.store.Entry(name)}), false
		}
	}
	q.fresh = 0
	return list
}

// takeAll empties the queue. It returns the surroundings as they are now, and
// the Services to render: all of them, if the viewpoint is new.
func (f *family) takeAll() (now surroundings, list []work, full bool) {
	p, q := f.proxier, &f.queue
	p.mu.Lock()
	defer p.mu.Unlock()
	now = p.settings.surround(f.base, p.lastNode, f.addresses)
	now.viewpoint.NodeUnknown = p.lastNode == nil
	full = f.rules == nil || !reflect.DeepEqual(now.viewpoint, f.around.viewpoint)
	if full {
		for name := range p.store.Names() {
			q.names[name] = true
		}
	}
	list = make([]work, 0, len(q.names))
	for name := range q.names {
		list = append(list, work{name, p.store.Entry(name)})
	}
	q.taken.merge(q.waiting)
	*q = queue{names: map[model.Name]bool{}, taken: q.taken}
	return now, list, full
}
