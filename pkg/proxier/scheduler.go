package proxier

import (
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/cow"
	"github.com/sluice/sluice/pkg/report"
)

// fallbacks has the Services that do not get the scheduler that they ask for.
type fallbacks = cow.Map[model.Name, report.SchedulerFallback]

// fallback says why a Service, which may be nil, does not get its wish.
func (s *settings) fallback(service *model.Service) (report.SchedulerFallback, bool) {
	if service == nil || service.Scheduler == "" {
		return report.SchedulerFallback{}, false
	}
	used, reason := s.planner.Scheduling.Choose(service.Scheduler)
	if reason == "" {
		return report.SchedulerFallback{}, false
	}
	return report.SchedulerFallback{
		Service: service.Name.String(), Asked: service.Scheduler, Used: used.String(), Reason: reason,
	}, true
}

// followSchedulers brings the fallbacks up to date, and logs the new ones.
func (p *Proxier) followSchedulers(changes []model.Change) {
	for _, change := range changes {
		if change.Endpoints {
			continue
		}
		known, _ := p.fallbacks.Get(change.Service)
		switch fallback, falls := p.settings.fallback(p.store.Entry(change.Service).Service); {
		case !falls:
			p.fallbacks.Delete(change.Service)
		case fallback != known:
			p.fallbacks.Set(change.Service, fallback)
			p.logger.Error(nil, "A Service cannot have the scheduler that it asks for", "service", fallback.Service,
				"asked", fallback.Asked, "used", fallback.Used, "reason", fallback.Reason)
		}
	}
}

// schedulerNotes returns explain's notes on a Service, which may be nil.
func (s *settings) schedulerNotes(service *model.Service) []string {
	fallback, falls := s.fallback(service)
	if !falls {
		return nil
	}
	return []string{fallback.String()}
}
