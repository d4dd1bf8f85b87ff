package top

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/pkg/report"
)

// reads is the share of the time for reading the conntrack table.
var reads = &budget.Budget{Share: 0.1}

// Options says what a Session ranks.
type Options struct {
	// Owners returns the node's frontends. It is called for each sample.
	Owners func(context.Context) ([]report.Owner, error)
	// Namespace, if set, leaves the other namespaces' Services out.
	Namespace string
	// Service, as namespace/name, ranks that Service's endpoints. Those in
	// Endpoints are listed even if they have no traffic.
	Service   string
	Endpoints []netip.AddrPort
	Sort      string
	Interval  time.Duration
}

// Session is one run of sluice top.
type Session struct {
	Options
	counter       *counter
	totals        counts
	started, last time.Time
	rest          time.Duration
	lost          bool
}

// Start begins to count.
func Start(ctx context.Context, options Options) (*Session, error) {
	s := &Session{Options: options, totals: counts{}}
	list, err := s.owners(ctx)
	if err != nil {
		return nil, err
	}
	s.counter, err = startCounter(list, s.Service != "", true)
	if err != nil {
		return nil, err
	}
	s.started = time.Now()
	s.last = s.started
	if s.Service != "" {
		for _, endpoint := range append([]netip.AddrPort{{}}, s.Endpoints...) {
			s.totals.at(subject{s.Service, endpoint})
		}
	}
	return s, nil
}

// Close stops the counting.
func (s *Session) Close() { s.counter.close() }

func (s *Session) owners(ctx context.Context) ([]report.Owner, error) {
	list, err := s.Owners(ctx)
	return slices.DeleteFunc(list, func(o report.Owner) bool {
		if s.Service != "" {
			return o.Service != s.Service
		}
		return s.Namespace != "" && !strings.HasPrefix(o.Service, s.Namespace+"/")
	}), err
}

// Next waits for an interval, or until enough is closed, and returns a sample.
func (s *Session) Next(ctx context.Context, enough <-chan struct{}) (result.Top, error) {
	if s.rest > 0 { // Not the first sample.
		if list, err := s.owners(ctx); err == nil { // A daemon that restarts leaves its rules in place.
			if err := s.counter.follow(list); err != nil {
				return result.Top{}, err
			}
		}
	}
	select {
	case <-enough:
	case <-time.After(max(s.Interval, s.rest)):
	}
	began := time.Now()
	rows, err := s.counter.flows(ctx)
	if err != nil {
		return result.Top{}, err
	}
	now := time.Now()
	taken, lost, err := s.counter.take()
	if err != nil {
		return result.Top{}, err
	}
	for key, t := range taken {
		total := s.totals.at(key)
		total.Add(*t)
		rows.at(key).NewPerSecond = float64(t.New) / now.Sub(s.last).Seconds()
	}
	for key, total := range s.totals {
		row := rows.at(key)
		row.New, row.Refused, row.Dropped = total.New, total.Refused, total.Dropped
	}
	s.last, s.rest, s.lost = now, reads.Rest(now.Sub(began)), s.lost || lost
	return s.rank(rows), nil
}

func (s *Session) rank(rows counts) result.Top {
	top := result.Top{Time: s.last, Seconds: s.last.Sub(s.started).Seconds(), Services: []result.Traffic{},
		Notes: slices.Clone(s.counter.blind)}
	if s.lost {
		top.Notes = append(top.Notes,
			"connections came faster than they could be counted, so the new, refused and dropped ones are too few")
	}
	for _, row := range rows {
		if row.Endpoint.IsValid() {
			top.Endpoints = append(top.Endpoints, *row)
		} else if s.Service != "" || *row != (result.Traffic{Service: row.Service}) {
			top.Services = append(top.Services, *row)
		}
	}
	top.Rank(s.Sort)
	return top
}
