package proxier

import (
	"maps"
	"slices"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

// fallbacks has the Services that do not get the scheduler that they ask for. A
// published one never changes.
type fallbacks map[model.Name]report.SchedulerFallback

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

// after returns the fallbacks after some changes, and logs the new ones.
func (known fallbacks) after(
	logger klog.Logger, s *settings, objects model.Snapshot, changes []model.Change,
) fallbacks {
	next, copied := known, false
	for _, change := range changes {
		if change.Endpoints {
			continue
		}
		fallback, falls := s.fallback(objects.Entry(change.Service).Service)
		if fallback == next[change.Service] {
			continue
		}
		if !copied {
			next, copied = make(fallbacks, len(known)+1), true
			maps.Copy(next, known)
		}
		delete(next, change.Service)
		if falls {
			next[change.Service] = fallback
			logger.Error(nil, "A Service cannot have the scheduler that it asks for", "service", fallback.Service,
				"asked", fallback.Asked, "used", fallback.Used, "reason", fallback.Reason)
		}
	}
	return next
}

// list sorts by Service.
func (known fallbacks) list() (all []report.SchedulerFallback) {
	for _, name := range slices.SortedFunc(maps.Keys(known), model.CompareNames) {
		all = append(all, known[name])
	}
	return all
}

// schedulerNotes returns explain's notes on a Service, which may be nil.
func (s *settings) schedulerNotes(service *model.Service) []string {
	fallback, falls := s.fallback(service)
	if !falls {
		return nil
	}
	return []string{fallback.String()}
}
