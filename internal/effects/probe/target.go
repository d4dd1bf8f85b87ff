package probe

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model/liveness"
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

// follow probes an endpoint until ctx ends.
func (p *Prober) follow(ctx context.Context, endpoint netip.AddrPort) {
	// against counts the results in a row that speak against the present state. One
	// that an earlier process left out may simply be new, so one answer brings it in.
	against := 0
	if p.ejected(endpoint) {
		against = successesToReturn - 1
	}
	interval := p.Interval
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
		if p.probe(ctx, endpoint, &against) {
			next = start.Add(min(timeout, interval))
			continue
		}
		if !slot.After(start) {
			slot = start.Add(interval - interval/10 + jitter(interval/5))
		}
		next = slot
	}
}

func (p *Prober) ejected(endpoint netip.AddrPort) bool {
	return p.Health.Snapshot().Out(liveness.Scheduled(endpoint))
}

func (p *Prober) eject(endpoint netip.AddrPort, reason string) {
	p.Health.Eject(liveness.Scheduled(endpoint), liveness.FailsProbes, reason)
}

func (p *Prober) convict(endpoint netip.AddrPort, err error) {
	p.eject(endpoint, err.Error())
	if p.OnSilent != nil && !refused(err) {
		p.OnSilent(endpoint)
	}
}

func jitter(span time.Duration) time.Duration { return rand.N(span + 1) }

// probe makes one attempt, and reports whether a failure awaits confirmation.
func (p *Prober) probe(ctx context.Context, endpoint netip.AddrPort, against *int) (suspect bool) {
	attempt, cancel := context.WithTimeout(ctx, timeout)
	err := p.connect(attempt, endpoint)
	cancel()
	p.mu.Lock()
	defer p.mu.Unlock()
	logger, failed, ejected := klog.FromContext(ctx), err != nil, p.ejected(endpoint)
	switch {
	case ctx.Err() != nil:
	case failed && !Unanswered(err):
		logger.V(2).Info("Cannot probe an endpoint; its state stays", "err", err)
	case failed && ejected:
		*against = 0
		p.convict(endpoint, err)
	case failed && *against+1 < failuresToEject:
		*against++
		return true
	case failed:
		*against, p.ejections = 0, p.ejections+1
		p.convict(endpoint, err)
		logger.Error(err, "Ejected an endpoint that does not answer")
	case !ejected:
		*against = 0
	case *against+1 < successesToReturn:
		*against++
	default:
		*against = 0
		p.Health.Restore(liveness.Scheduled(endpoint))
		logger.Info("An ejected endpoint answers again")
	}
	return false
}
