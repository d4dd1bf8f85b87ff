package proxier

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// Anyone who gets past the rules can cause hits, so what they prompt is
	// limited: quick checks to minWatchGap, full comparisons to 2% of the time.
	minWatchGap       = 100 * time.Millisecond
	hitCompareSpacing = 50

	keptRepairs = 10
	keptHits    = 16
)

type driftState struct {
	suspected bool // a held port was hit, and no comparison has said why
	repairing bool // drift was found, and its repair is not yet committed
	watchedAt time.Time
	compareAt time.Time
	failing   bool
}

// portHit is called by the port holder's goroutine.
func (p *Proxier) portHit(port nodeport.Port, hits int) {
	signal(p.family(port.Addr.Addr().Is6()).hit)
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, known := p.hits[port]; !known && len(p.hits) == keptHits {
		delete(p.hits, slices.MinFunc(slices.Collect(maps.Keys(p.hits)), func(a, b nodeport.Port) int { return p.hits[a].Last.Compare(p.hits[b].Last) }))
	}
	p.hits[port] = report.HitPort{
		Port: port.Addr.Port(), Protocol: strings.ToUpper(string(port.Protocol)), Hits: p.hits[port].Hits + uint64(hits), Last: time.Now(),
	}
}

// watch looks for other programs' changes to the rules. The next write repairs them.
func (f *family) watch(ctx context.Context) {
	d, logger := &f.drift, klog.FromContext(ctx)
	if time.Since(d.watchedAt) < minWatchGap {
		return
	}
	found, err := f.writer.Watch(ctx)
	d.watchedAt = time.Now()
	if d.suspected && len(found) == 0 && err == nil && !f.writer.Dirty() && d.watchedAt.After(d.compareAt) {
		found, err = f.writer.Compare(ctx)
		d.suspected, d.compareAt = false, time.Now().Add(max(hitCompareSpacing*time.Since(d.watchedAt), tick))
	}
	if err != nil && !d.failing && ctx.Err() == nil {
		logger.Error(err, "Cannot compare the rules with the kernel's")
	}
	d.failing = err != nil
	if len(found) == 0 || f.rules == nil {
		return
	}
	d.suspected, d.repairing = false, true
	f.effects.held.pause()

	const shown = 3
	var what []string
	for _, drift := range found[:min(len(found), shown)] {
		what = append(what, drift.String())
	}
	if len(found) > shown {
		what = append(what, fmt.Sprintf("and %d more", len(found)-shown))
	}
	repair := report.Repair{Time: time.Now(), Family: f.label, What: strings.Join(what, "; ")}
	logger.Info("Repairing rules that another program changed", "drift", repair.What)
	p := f.proxier
	p.metrics.Repairs.WithLabelValues(f.label).Inc()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.repairs = append(p.repairs[max(0, len(p.repairs)+1-keptRepairs):], repair)
	f.queue.taken.merge(tally{since: f.queue.waiting.since})
	f.queue.taken.merge(tally{since: repair.Time}) // Missing rules count against health too.
}
