package proxier

import (
	"github.com/sluice/sluice/pkg/report"
)

// position follows how far one family's kernel is in the API server's history.
// It may say too little, and never too much: deploy scripts act on it.
type position struct {
	committed report.Versions
	// taken is what the next commit reaches.
	taken report.Versions
	// partial is set while the last commit lacks the changes of some Services.
	partial bool
}

func (p *position) commit(partial bool) {
	p.partial = partial
	if !partial {
		p.committed = p.taken
	}
}

// follow takes the versions that the queue has seen. With nothing to write, as
// after a bookmark or a change of the other family, the kernel is there already.
func (p *position) follow(seen report.Versions, idle bool) {
	if idle && !p.partial {
		p.committed, p.taken = seen, seen
	}
	// A list from a restored etcd leads back.
	p.committed, p.taken = p.committed.Min(seen), p.taken.Min(seen)
}

// committedVersions returns what the kernel has of c in all families that matter.
func (p *Proxier) committedVersions(c *cluster) report.Versions {
	versions := c.Versions()
	for _, f := range p.families {
		queued, s := f.queue.progress.Load(), f.state()
		unused := !f.primary() && c.Count(f.name) == 0 && (s.commit == nil || s.commit.Plan.Counts().Services == 0)
		if s.unavailable == "" && !unused {
			versions = versions.Min(queued.committed)
		}
	}
	return versions
}
