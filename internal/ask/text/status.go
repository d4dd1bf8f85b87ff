package text

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/pkg/report"
)

// statusRows is how much of each list fits on one screen.
const statusRows = 3

type statusSheet struct {
	sheet
	report.Status
}

// Status prints a daemon's state. Unless all is set, it cuts long lists short.
func (p *Printer) Status(status report.Status, all bool) {
	s := statusSheet{p.sheet("", statusRows, all), status}
	s.headline()
	s.Line()
	s.dataplane()
	s.source()
	if s.NodeMissing {
		s.line("Node", Warn("there is no Node %q; check --hostname-override", s.Node))
	}
	for _, family := range s.Families {
		s.family(family)
	}
	if lock := s.Lock; lock != nil {
		s.line("Lock", Warn("waiting for %s", s.since(lock.WaitingSince)), Plain(", holder: %s", lock.Holder))
	}
	s.ports()
	s.faults()
}

func (s statusSheet) since(t time.Time) string { return lapse(s.Time.Sub(t)) }

// ago is empty for an unknown time.
func (s statusSheet) ago(prefix string, t time.Time) Span {
	if t.IsZero() {
		return Span{}
	}
	return Plain("%s%s ago", prefix, s.since(t))
}

func (s statusSheet) headline() {
	state := Good("healthy")
	switch {
	case !s.Healthy:
		state = Bad("unhealthy")
	case s.OtherProxy != nil && s.OtherProxy.Waiting:
		state = Warn("waiting for %s to leave", s.OtherProxy.Name)
	case s.OtherProxy != nil:
		state = Bad("not the only proxy")
	case !s.Synced:
		state = Warn("starting")
	case !s.Source.StaleSince.IsZero():
		state = Warn("%s", s.Source.Staleness())
	case len(result.ProgressOf(s.Status).Faults()) > 0:
		state = Warn("healthy, with warnings")
	}
	spans := []Span{Plain("%s on ", strings.TrimSpace("Sluice "+s.Version)), Bold("%s", s.Node), Plain(": "), state}
	if !s.Started.IsZero() {
		spans = append(spans, Plain(", up %s", s.since(s.Started)))
	}
	s.Line(spans...)
}

// dataplane shows the mode and the scheduler only where they are not the obvious ones.
func (s statusSheet) dataplane() {
	backend := []Span{Plain("iptables-%s", s.Backend)}
	if s.Backend == s.Dataplane {
		backend[0] = Plain("%s", s.Backend)
	}
	if s.Mode != s.Dataplane {
		backend = append(backend, Plain(", in place of kube-proxy's %s mode", s.Mode))
	}
	s.line("Backend", backend...)
	if schedulers[s.Scheduler] != "" {
		s.line("Scheduler", Plain("%s", s.Scheduler))
	}
	if other := s.OtherProxy; other != nil {
		s.line("Other proxy", Bad("%s", other), s.ago(", first seen ", other.Since))
	}
	if d := s.Drain; d != nil {
		s.line("IPVS", Plain("draining for %s, at most %s more: %s on %s, %s on kube-ipvs0", s.since(d.Since),
			lapse(max(0, d.Until.Sub(s.Time))),
			Count(d.Connections, "connection"), Count(d.VirtualServices, "virtual service"), Count(d.Addresses, "IP")))
	}
}

func (s statusSheet) source() {
	label, event, never := "API server", ", last contact ", ", no contact yet"
	if s.Source.Kind == report.SourceManifests {
		label, event, never = "Manifests", ", read ", ", not read yet"
	}
	contact := s.ago(event, s.Source.LastContact)
	if s.Source.LastContact.IsZero() {
		contact = Warn("%s", never)
	}
	s.line(label, Plain("%s", s.Source.Location), contact)
	if s.Source.Via != "" {
		s.line("", Warn("that address does not answer; the way in use is %s", s.Source.Via))
	}
	if s.Source.Error != "" {
		s.line("", Bad("%s", s.Source.Error))
	}
	if since := s.Source.StaleSince; !since.IsZero() {
		s.line("", Warn("%s", s.Source.Staleness()), Plain(" (%s ago); the rules stay as they are", s.since(since)))
	}
}

func (s statusSheet) family(f report.Family) {
	if f.Unavailable != "" {
		s.line(f.Name, Plain("not served: %s", f.Unavailable))
		return
	}
	s.line(f.Name,
		Plain("%s, %s, %s", Count(f.Services, "Service"), Count(f.Endpoints, "endpoint"), Count(f.Rules, "rule")))
	written := Plain("nothing written yet")
	if w := f.LastWrite; w != nil {
		written = Plain("last write %s ago (%s in %s)", s.since(w.Time), Count(w.Rules, "rule"),
			secondsLapse(w.Seconds))
	}
	pending := Plain("nothing pending")
	if f.Pending > 0 && !f.PendingSince.IsZero() {
		pending = Warn("%s pending for %s", Count(f.Pending, "change"), s.since(f.PendingSince))
	} else if f.Pending > 0 {
		pending = Warn("%s pending", Count(f.Pending, "change"))
	}
	s.line("", written, Plain(", "), pending)
	if b := f.Backoff; b != nil {
		s.line("", Bad("%s, next try in %s", Count(b.Failures, "failed write"), lapse(b.RetryAt.Sub(s.Time))),
			Plain(": %s", b.Error))
	}
}

func (s statusSheet) ports() {
	s.line("NodePorts", Plain("%s held (%s), %s busy, %s hit", number(s.Ports.Held), s.Ports.Mode,
		number(len(s.Ports.Busy)), number(len(s.Ports.Hit))))
	s.rows("  busy", mapRows(s.Ports.Busy, func(p report.BusyPort) []Span {
		return []Span{Warn("%d/%s", p.Port, p.Protocol), Plain("%s", p.Error)}
	}))
	s.rows("  spared", mapRows(s.Ports.Spared, func(p report.SparedPort) []Span {
		return []Span{Plain("%d/%s", p.Port, p.Protocol), Plain("%s", p.Reason)}
	}))
	s.rows("  hit", mapRows(s.Ports.Hit, func(p report.HitPort) []Span {
		return []Span{Warn("%d/%s", p.Port, p.Protocol), Plain("%s", Count(p.Hits, "time")), s.ago("last ", p.Last)}
	}))
}

func (s statusSheet) faults() {
	s.rowsOrNone("Ejected", mapRows(s.Ejected, func(e report.Ejection) []Span {
		evidence := e.Error
		if e.InUse {
			evidence += "; still in use, until the next write or until the Service can spare it"
		}
		return []Span{
			Warn("%s", e.Endpoint), Plain("%s", e.Service), place(e.Place), s.ago("", e.Since), Plain("%s", evidence),
		}
	}))
	s.rows("Not probed", mapRows(s.Unprobeable, func(service string) []Span {
		return []Span{Warn("%s", service), Plain("no such Service has a TCP port; check --probe-services")}
	}))
	s.rowsOrNone("Quarantined", mapRows(s.Quarantined, func(q report.Quarantine) []Span {
		return []Span{Bad("%s", q.Service), Plain("%s", q.Family), s.ago("", q.Since), Plain("%s", q.Error)}
	}))
	repairs := mapRows(s.Repairs, func(r report.Repair) []Span {
		return []Span{s.ago("", r.Time), Plain("%s", r.Family), Plain("%s", r.What)}
	})
	slices.Reverse(repairs)
	s.rowsOrNone("Repairs", repairs)
	s.rows("Conflicts", mapRows(s.Conflicts, func(c report.Conflict) []Span {
		return []Span{Warn("%s", c.Frontend), Plain("goes to %s, not to %s", c.Winner, strings.Join(c.Losers, ", "))}
	}))
	s.rows("Closed", mapRows(s.Closed, func(o report.Closed) []Span {
		return []Span{
			Warn("%s", o.Service), Plain("its load balancer has no %s source range, and admits nobody there", o.Family),
		}
	}))
	s.rows("Degraded", mapRows(s.Degraded, func(d report.Degradation) []Span {
		return []Span{Warn("no %s", d.Feature), Plain("%s", d.Family), Plain("%s", d.Consequence)}
	}))
	s.rows("Fall-backs", mapRows(s.SchedulerFallbacks, func(f report.SchedulerFallback) []Span {
		return []Span{Warn("%s", cmp.Or(f.Service, "all Services")), Plain("%s", f)}
	}))
	s.rows("Leftovers", mapRows(s.Leftovers, func(l report.Leftover) []Span {
		return []Span{Warn("%s", l.Where), Plain("%s", l.Remedy)}
	}))
}

func (s statusSheet) rowsOrNone(label string, rows [][]Span) {
	if len(rows) == 0 {
		s.line(label, Plain("none"))
	}
	s.rows(label, rows)
}
