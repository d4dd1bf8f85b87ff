package failover

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// A connection is found in one round, listened to during the next, and reset after a second
	// round of silence: 18 s after it began to hang, plus any rest that the search needs.
	hangRound    = 6 * time.Second
	silentRounds = 2
	// maxOrphans bounds the connections that are followed, each at a request to the kernel in every round.
	maxOrphans = 8192
)

// hangs resets the connections whose endpoint has left the API and leaves their data
// unacknowledged. TCP would go on trying for a quarter of an hour.
type hangs struct {
	*Monitor
	lost   atomic.Bool // a Service has lost an endpoint since the last search
	resets atomic.Uint64

	// The rest belongs to run.
	rules    *sensor.Resets
	searched *plan.Plan // at the last search; it knows the Services that have gone since
	// orphans are the open connections to endpoints that the rules no longer use.
	orphans map[sensor.Connection]*orphan
	watched []sensor.Connection
}

type orphan struct {
	conntrack.Entry
	service model.Name
	silent  int // rounds in a row
	reset   bool
}

func newHangs(m *Monitor) *hangs {
	return &hangs{Monitor: m, rules: sensor.NewResets(m.Family), orphans: map[sensor.Connection]*orphan{}}
}

func (h *hangs) follow(before *plan.Plan, c *reconciler.Commit) {
	for name := range c.Services {
		if h.lost.Load() || before == nil || losesEndpoints(before.Service(name), c.Plan.Service(name)) {
			h.lost.Store(true)
			return
		}
	}
}

func (h *hangs) run(ctx context.Context) {
	logger := klog.FromContext(ctx)
	share := budget.Budget{Share: 0.015, Burst: 30 * time.Second}
	var searchAt time.Time
	h.searched = h.plan.Load()
	for budget.Sleep(ctx, hangRound); ctx.Err() == nil; budget.Sleep(ctx, hangRound) {
		var err error
		if time.Now().After(searchAt) && h.lost.Swap(false) {
			searchAt = share.Spend(cputime.Of(func() { err = h.search(ctx) }))
		}
		err = errors.Join(err, h.round(ctx))
		if err != nil && ctx.Err() == nil {
			logger.V(1).Info("Cannot look for connections that hang", "err", err)
		}
	}
}

// search finds the orphans. There can be no new ones until another endpoint goes.
func (h *hangs) search(ctx context.Context) error {
	now := h.plan.Load()
	err := conntrack.ListOpen(ctx, h.Family, func(e conntrack.Entry) {
		c := sensor.Connection{Client: e.Client, Frontend: e.Destination}
		current, served := ownerOf(now, e)
		if served && model.Contains(current.Port.Serving, e.Backend) {
			return
		}
		if !served {
			current, served = ownerOf(h.searched, e)
		}
		if served && !current.Service.NoFailover && h.orphans[c] == nil && len(h.orphans) < maxOrphans {
			h.orphans[c] = &orphan{Entry: e, service: current.Service.Name}
		}
	})
	if err != nil {
		h.lost.Store(true)
		return err
	}
	h.searched = now
	return nil
}

func ownerOf(p *plan.Plan, e conntrack.Entry) (plan.Claim, bool) {
	f := plan.Frontend{Addr: e.Destination.Addr(), Port: e.Destination.Port(), Protocol: model.TCP}
	if claim, served := p.Winner(f); served || !p.Node.IsLocal(f.Addr) {
		return claim, served
	}
	return p.Winner(plan.Frontend{Port: f.Port, Protocol: model.TCP})
}

// round resets the orphans that have waited in vain, and listens to those that wait now.
func (h *hangs) round(ctx context.Context) error {
	waiting, err := h.waiting()
	if err != nil {
		return err
	}
	unheard, err := h.rules.Unheard(h.watched)
	if err != nil {
		return err
	}
	var overdue []sensor.Connection
	for c, o := range h.orphans {
		o.silent++
		if !waiting[c] || !unheard[c] {
			o.silent = 0
		}
		if o.silent >= silentRounds {
			overdue = append(overdue, c)
		}
	}
	doomed := h.toDeadAddresses(ctx, overdue)
	h.watched = slices.Collect(maps.Keys(waiting))
	if err := h.rules.Set(h.watched, doomed); err != nil {
		h.watched = nil
		return err
	}
	for _, c := range doomed {
		if o := h.orphans[c]; !o.reset {
			o.reset = true
			h.resets.Add(1)
			klog.FromContext(ctx).V(1).Info("Resetting a connection whose endpoint has left and is silent",
				"client", c.Client, "service", o.service.String(), "endpoint", o.Backend)
		}
		// The client's next retransmission may be two minutes away.
		err = errors.Join(err, probe.Provoke(ctx, c.Frontend, c.Client))
	}
	return err
}

// waiting forgets the orphans that have closed or are in use again. Of the others it returns
// those whose endpoint has left the API and owes the client an acknowledgement.
func (h *hangs) waiting() (map[sensor.Connection]bool, error) {
	var table conntrack.Table
	defer table.Close()
	waiting, objects, now := map[sensor.Connection]bool{}, h.Objects(), h.plan.Load()
	for c, o := range h.orphans {
		e, open, err := table.Again(o.Entry)
		switch claim, served := ownerOf(now, o.Entry); {
		case err != nil:
			return nil, err
		case !open, served && model.Contains(claim.Port.Serving, o.Backend):
			delete(h.orphans, c)
		case e.Unacknowledged && !objects.Entry(o.service).Serves(o.Backend.Addr()):
			waiting[c] = true
		}
	}
	return waiting, nil
}

// toDeadAddresses returns the connections whose endpoint does not answer a probe either. One
// that is there resets its connections by itself, and conntrack's record of them could be wrong.
func (h *hangs) toDeadAddresses(ctx context.Context, connections []sensor.Connection) (dead []sensor.Connection) {
	silent := map[netip.AddrPort]*atomic.Bool{}
	var probes sync.WaitGroup
	for _, c := range connections {
		if endpoint := h.orphans[c].Backend; silent[endpoint] == nil && len(silent) < maxRemembered {
			result := new(atomic.Bool)
			silent[endpoint] = result
			probes.Go(func() { result.Store(h.ask(ctx, probe.Handshake, endpoint, time.Second) == report.Silent) })
		}
	}
	probes.Wait()
	return slices.DeleteFunc(connections, func(c sensor.Connection) bool {
		result := silent[h.orphans[c].Backend]
		return result == nil || !result.Load()
	})
}
