package failover

import (
	"context"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/report"
)

const (
	firstRetry, lastRetry = 2 * time.Second, 30 * time.Second
	// returnTimeout lets an endpoint come back that is only far away.
	returnTimeout = 3 * time.Second
	// trialAfter is when TCP clients get to try an endpoint, if its probes may be denied.
	trialAfter = 30 * time.Second
	// longestAbsence ends any ejection that no new verdict has confirmed.
	longestAbsence = 5 * time.Minute
)

// absence is an endpoint or an address that is out. Monitor.mu guards it.
type absence struct {
	uses      []model.Use // all that it covers
	convicted time.Time   // most recently
	certain   bool
}

// eject carries out the inquiry's verdict.
func (i *inquiry) eject(ctx context.Context) {
	cause, target, uses := i.evidence.cause(), liveness.Target{Addr: i.endpoint.Addr()}, i.uses
	if cause != liveness.Dead {
		target = liveness.Port(uint8(i.endpoint.Protocol), i.endpoint.AddrPort)
		uses = slices.DeleteFunc(slices.Clone(uses), func(use model.Use) bool { return endpointOf(use) != i.endpoint })
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	_, known := i.absent[target]
	if !known && len(i.absent) >= maxRemembered {
		return
	}
	i.absent[target] = &absence{uses, time.Now(), i.evidence.certain()}
	for _, use := range uses {
		i.awaited[use.Service.Name] = true
	}
	i.Health.Eject(target, cause, i.evidence.reason())
	if known {
		return
	}
	i.ejections.Add(1)
	service := i.own[0].Service.Name
	place := i.Objects().Entry(service).Places()[target.Addr]
	logger := klog.FromContext(ctx).WithValues("service", service.String(), "endpoint", i.endpoint.AddrPort,
		"pod", place.Pod, "node", place.Node)
	logger.Error(nil, "Ejected an endpoint that fails its clients", "evidence", i.evidence.reason())
	i.workers.Go(func() {
		if why := i.awaitReturn(ctx, target); ctx.Err() == nil {
			i.restore(target)
			logger.Info("An ejection has ended", "reason", why)
		}
	})
}

// awaitReturn waits until the ejection should end, and says why.
func (i *inquiry) awaitReturn(ctx context.Context, target liveness.Target) string {
	longest := longestAbsence
	if i.endpoint.Protocol != model.TCP && !i.evidence.siblingAnswers { // Only its clients can try it.
		longest = trialAfter
	}
	retry := budget.Backoff{First: firstRetry, Last: lastRetry}
	for retry.Fail(); ctx.Err() == nil; budget.Sleep(ctx, time.Second) {
		i.mu.Lock()
		a := i.absent[target]
		i.mu.Unlock()
		objects, lasted := i.Objects(), time.Since(a.convicted)
		switch {
		case !slices.ContainsFunc(a.uses, func(use model.Use) bool {
			return objects.Entry(use.Service.Name).Serves(target.Addr)
		}):
			return "the endpoint has left the API" // Its address may soon be another pod's.
		case i.answersClients(a):
			return "the endpoint answers clients"
		case lasted > longest:
			return "nothing has confirmed it for " + longest.String()
		case lasted > trialAfter && !a.certain && !i.Health.Snapshot()[target].OnTrial:
			i.Health.Try(target)
		case time.Now().Before(retry.Until):
		case i.answersProbe(ctx):
			return "the endpoint answers probes"
		default:
			retry.Fail()
		}
	}
	return ""
}

// answersClients reports whether an endpoint that is out has answered all the same: late, on
// trial, or in a Service that still uses it.
func (m *Monitor) answersClients(a *absence) bool {
	for _, use := range a.uses[:min(len(a.uses), watchedSiblings)] {
		if last, _ := m.sensor.LastAnswer(endpointOf(use)); last.After(a.convicted) {
			m.markSelective(endpointOf(use))
			return true
		}
	}
	return false
}

func (i *inquiry) answersProbe(ctx context.Context) bool {
	if i.evidence.mute && i.evidence.cause() == liveness.Refusing { // No more can be known of such a port.
		return i.ask(ctx, nil, i.endpoint.AddrPort, returnTimeout) == report.Answered &&
			i.ask(ctx, i.method(), i.endpoint.AddrPort, secondTimeout) != report.Refused
	}
	// If the address is back and this port is not, the next verdict is on the port alone.
	result := i.ask(ctx, methodFor(i.own[0]), i.endpoint.AddrPort, returnTimeout)
	return result == report.Answered || result == report.Refused && i.evidence.cause() == liveness.Dead
}

func (m *Monitor) restore(target liveness.Target) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, use := range m.absent[target].uses {
		delete(m.awaited, use.Service.Name)
	}
	delete(m.absent, target)
	m.Health.Restore(target)
}

// usesOfAbsent returns those of an endpoint whose last verdict is at least so old.
func (m *Monitor) usesOfAbsent(e sensor.Endpoint, age time.Duration) (uses []model.Use) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, target := range []liveness.Target{{Addr: e.Addr()}, liveness.Port(uint8(e.Protocol), e.AddrPort)} {
		if a := m.absent[target]; a != nil && time.Since(a.convicted) > age {
			uses = append(uses, a.uses...)
		}
	}
	return slices.DeleteFunc(uses, func(use model.Use) bool { return endpointOf(use) != e })
}

// Stats is a Monitor's state at one moment.
type Stats struct {
	// Ejected has an entry for each port of each Service, in no order.
	Ejected  []report.Ejection
	Degraded []report.Degradation
	// These count from the start.
	Ejections, Probes, Resets uint64
}

// Stats returns the Monitor's state. That of a nil Monitor is zero.
func (m *Monitor) Stats() (stats Stats) {
	if m == nil {
		return stats
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	stats.Ejections, stats.Probes, stats.Resets = m.ejections.Load(), m.probes.Load(), m.hangs.resets.Load()
	if m.failure != nil {
		stats.Degraded = []report.Degradation{{
			Family: string(m.Family), Feature: "nf_tables for failover",
			Consequence: "dead endpoints stay in use until the API or a scheduled probe says so: " + m.failure.Error(),
		}}
	}
	health := m.Health.Snapshot()
	for _, a := range m.absent {
		for _, use := range a.uses {
			if e := health.Failed(uint8(use.Port.Protocol), use.Endpoint); e.Cause != liveness.None {
				stats.Ejected = append(stats.Ejected, report.Ejection{
					Service: use.Service.Name.String(), Endpoint: use.Endpoint, Since: e.Since, Error: e.Reason,
					Cause: e.Cause.Report(), InUse: m.inUse(use),
				})
			}
		}
	}
	return stats
}
