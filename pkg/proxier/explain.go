package proxier

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

// Query is a question for Explain.
type Query = report.Query

// Explanation is what "sluice explain -o json" prints.
type Explanation = report.Explanation

// Explain says what the rules do with a new connection. It does not read the
// kernel, and so leaves the rules' counters empty.
func (p *Proxier) Explain(q Query) (Explanation, error) {
	return p.ExplainContext(context.Background(), q)
}

// ExplainContext is Explain that gives up when ctx ends.
func (p *Proxier) ExplainContext(ctx context.Context, q Query) (Explanation, error) {
	c, health := p.cluster.Load(), p.health.Snapshot()
	node := explain.Node{Objects: c.Snapshot, InterfaceTo: host.InterfaceTo}
	for _, f := range p.families {
		if s := f.state(); s.commit != nil {
			ejected := func(name model.Name) model.Ejected {
				return c.Entry(name).Ejections(health, p.settings.probed[name])
			}
			node.Families = append(node.Families, explain.Family{
				Plan: s.commit.Plan, Rules: s.commit.Rules, Ejected: ejected, Observed: f.observed,
				Notes: func(name model.Name) []string {
					entry := c.Entry(name)
					return append(s.notes(name, f.resolve(c, name, s.commit.Plan.Node.Viewpoint, health)),
						p.settings.schedulerNotes(entry)...)
				},
			})
		}
	}
	if len(node.Families) == 0 {
		return Explanation{}, errors.New("no rules have been written yet; sluice status says what the proxy waits for")
	}
	answer, err := node.Explain(ctx, q)
	var ejections metrics.Snapshot
	p.describeHealth(c, &ejections)
	answer.Notes = append(answer.Notes, report.EjectionNotes(ejections.Ejected, func(service string) bool {
		return slices.ContainsFunc(answer.Frontends, func(f report.Frontend) bool { return f.Service == service })
	})...)
	answer.Backend, answer.Notes = p.driver.Backend(), append(answer.Notes, p.takeover.Notes()...)
	return answer, err
}

// notes says why a Service's rules in the kernel are not as wanted.
func (s *state) notes(name model.Name, wanted *model.Resolved) (notes []string) {
	if s.backoff != nil {
		notes = append(notes, "writes are failing, so the kernel may have older rules: "+s.backoff.Error)
	}
	quarantined := slices.IndexFunc(s.commit.Quarantined, func(q report.Quarantine) bool {
		return q.Service == name.String()
	})
	switch {
	case quarantined >= 0:
		notes = append(notes, "in quarantine, with its last good rules: "+s.commit.Quarantined[quarantined].Error)
	case slices.Contains(s.commit.SetAside, name):
		notes = append(notes,
			"a change to this Service is set aside, while the proxy looks for a Service that the kernel rejects")
	case !reflect.DeepEqual(wanted.WithoutWeights(), s.commit.Plan.Service(name).WithoutWeights()):
		notes = append(notes, "a change to this Service is waiting for the next write")
	}
	return notes
}

// ServiceNames returns each proxied Service as namespace/name, sorted.
func (p *Proxier) ServiceNames() []string {
	names := []string{}
	for name := range p.cluster.Load().Names() {
		names = append(names, name.String())
	}
	slices.Sort(names)
	return names
}
