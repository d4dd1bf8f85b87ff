package proxier

import (
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/cow"
	"github.com/sluice/sluice/pkg/report"
)

// fallbacks has the Services that do not get the scheduler, slow start or weights that they ask for.
type fallbacks = cow.Map[model.Name, []report.SchedulerFallback]

// followSchedulers brings the fallbacks up to date, and logs the new ones.
func (p *Proxier) followSchedulers(changes []model.Change) {
	for _, change := range changes {
		if !change.MayChangeFallbacks() {
			continue
		}
		known, _ := p.fallbacks.Get(change.Service)
		current := p.settings.planner.Scheduling.Fallbacks(p.store.Entry(change.Service))
		if len(current) == 0 {
			p.fallbacks.Delete(change.Service)
			continue
		}
		p.fallbacks.Set(change.Service, current)
		for _, f := range current {
			switch {
			case slices.Contains(known, f):
			case f.Annotation == "":
				p.logger.Error(nil, "A Service cannot have the scheduler that it asks for", "service", f.Service,
					"asked", f.Asked, "used", f.Used, "reason", f.Reason)
			default:
				p.logger.Error(nil, "An annotation has a wrong value", "service", f.Service, "problem", f.String())
			}
		}
	}
}

// schedulerNotes returns explain's notes on a Service.
func (s *settings) schedulerNotes(entry model.Entry) (notes []string) {
	for _, fallback := range s.planner.Scheduling.Fallbacks(entry) {
		notes = append(notes, fallback.String())
	}
	return notes
}
