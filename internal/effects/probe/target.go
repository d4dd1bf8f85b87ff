package probe

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"time"

	"k8s.io/klog/v2"
)

// DefaultInterval makes 5,000 nodes send an endpoint 167 probes a second.
//
// First sight is the exception. For every node to eject a dead endpoint within
// 10 s, all 5,000 must probe it within 10 s, which no schedule does at 200 a
// second. The first probes are spread over 6 s (833 a second), and paid for by
// silence until the first interval ends: no 30 s average exceeds 167 a second
// by more than chance. Only an endpoint that does not answer is probed faster.
const DefaultInterval = 30 * time.Second

const (
	// firstSpread + failuresToEject*timeout = 9 s, which leaves one for the write.
	firstSpread     = 6 * time.Second
	timeout         = time.Second
	failuresToEject = 3
	// The successes come at the usual interval, so that an API server that has
	// just started is not met by a multiple of the usual rate.
	successesToReturn = 2
)

// target is an endpoint that is probed. The Prober's lock guards its health.
type target struct {
	service  string
	endpoint netip.AddrPort
	stop     context.CancelFunc // Nil until it has a worker.
	health
}

type health struct {
	since     time.Time // Of the ejection; zero while the endpoint is in.
	streak    int       // Results in a row that speak against the present state.
	lastError string
}

// leftOut is the health of an endpoint that an earlier process left out. It may
// simply be new, so one answer brings it in.
func leftOut() health {
	return health{since: time.Now(), streak: successesToReturn - 1, lastError: "left out before the restart, and not yet probed"}
}

func (h *health) ejected() bool { return !h.since.IsZero() }

// record takes a verdict, and reports whether it changed the state.
func (h *health) record(err error) bool {
	if err != nil {
		h.lastError = err.Error()
	}
	if (err != nil) == h.ejected() {
		h.streak = 0
		return false
	}
	h.streak++
	switch {
	case err != nil && h.streak >= failuresToEject:
		h.since, h.streak = time.Now(), 0
	case err == nil && h.streak >= successesToReturn:
		*h = health{}
	default:
		return false
	}
	return true
}

// follow probes a target until ctx ends.
func (p *Prober) follow(ctx context.Context, t *target) {
	interval := p.cfg.Interval
	next := time.Now().Add(jitter(min(firstSpread, interval)))
	// All nodes see an endpoint at the same moment. A random phase over a whole
	// interval makes their joint rate flat from the second probe on.
	slot := time.Now().Add(interval + jitter(interval))
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Until(next)):
		}
		start := time.Now()
		if suspect := p.probe(ctx, t); suspect {
			next = start.Add(min(timeout, interval))
			continue
		}
		if !slot.After(start) {
			slot = start.Add(interval - interval/10 + jitter(interval/5))
		}
		next = slot
	}
}

func jitter(span time.Duration) time.Duration { return rand.N(span + 1) }

// probe makes one attempt, and reports whether a failure awaits confirmation.
func (p *Prober) probe(ctx context.Context, t *target) (suspect bool) {
	attempt, cancel := context.WithTimeout(ctx, timeout)
	err := p.connect(attempt, t.endpoint)
	cancel()
	log := klog.FromContext(ctx).WithValues("service", t.service, "endpoint", t.endpoint)
	if ctx.Err() != nil {
		return false
	}
	if err != nil && !Unanswered(err) {
		log.V(2).Info("Cannot probe an endpoint; its state stays", "err", err)
		return false
	}

	p.mu.Lock()
	changed, ejected := t.record(err), t.ejected()
	if changed && ejected {
		p.ejections++
	}
	p.mu.Unlock()

	if changed {
		if ejected {
			log.Error(err, "Ejected an endpoint that does not answer")
		} else {
			log.Info("An ejected endpoint answers again")
		}
		p.cfg.OnChange(t.service)
	}
	return err != nil && !ejected
}
