package daemon

import (
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/report"
)

// relay stands in for the proxier while that still probes the kernel, so that
// the source and the health server can start first.
type relay struct {
	proxier atomic.Pointer[proxier.Proxier]

	mu    sync.Mutex
	early proxier.Update
}

func (r *relay) apply(changes *model.Update) {
	update := (*proxier.Update)(changes)
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.proxier.Load(); p != nil {
		p.Apply(update)
	} else {
		r.early.Merge(update)
	}
}

func (r *relay) attach(p *proxier.Proxier) {
	r.mu.Lock()
	defer r.mu.Unlock()
	early := r.early
	r.early = proxier.Update{}
	p.Apply(&early)
	r.proxier.Store(p)
}

// health is alive, but neither eligible nor ready, until there is a proxier.
func (r *relay) health() report.Health {
	if p := r.proxier.Load(); p != nil {
		return p.Health()
	}
	return report.Health{}
}

// node answers on the admin socket.
type node struct {
	*proxier.Proxier
	daemon *Daemon
}

func (n node) Status() report.Status { return n.daemon.status() }

// status adds what the proxier cannot know. It is healthy and not synced until there is one.
func (d *Daemon) status() report.Status {
	status := report.Status{Healthy: true}
	if p := d.relay.proxier.Load(); p != nil {
		status = p.Status()
	}
	status.Version, status.Started, status.Source = d.Version, d.started, d.sourceStatus()
	return status
}
