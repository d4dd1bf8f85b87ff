package proxier

import (
	"errors"
	"slices"

	"github.com/sluice/sluice/internal/ask/explain"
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
	answer, err := p.explain(q)
	if err != nil {
		return answer, err
	}
	answer.Backend = string(p.settings.Backend)
	explain.Suggest(&answer, p.ServiceNames)
	return answer, nil
}

func (p *Proxier) explain(q Query) (Explanation, error) {
	node := explain.Node{InterfaceTo: host.InterfaceTo, Entry: func(name model.Name) model.Entry {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.store.Entry(name)
	}}
	for _, f := range p.families {
		f.rendering.RLock()
		defer f.rendering.RUnlock()
		if f.rules != nil {
			node.Families = append(node.Families, explain.Family{
				Name: f.label, Rules: f.rules, Viewpoint: f.around.viewpoint, Addresses: f.around.addresses,
				NodePorts: f.around.nodePorts, Ejected: f.ejected, Notes: f.notes,
			})
		}
	}
	if len(node.Families) == 0 {
		return Explanation{}, errors.New("no rules have been written yet; sluice status says what the proxy waits for")
	}
	return node.Explain(q)
}

// notes says why a Service's rules in the kernel may be behind.
func (f *family) notes(name model.Name) []string {
	f.proxier.mu.Lock()
	defer f.proxier.mu.Unlock()
	var notes []string
	if _, queued := f.queue.names[name]; queued {
		notes = append(notes, "a change to this Service is waiting for the next write")
	}
	if f.shared.backoff != nil {
		notes = append(notes, "writes are failing, so the kernel may have older rules: "+f.shared.backoff.Error)
	}
	for _, q := range f.shared.quarantined {
		if q.Service == name.String() {
			notes = append(notes, "in quarantine, with its last good rules: "+q.Error)
		}
	}
	return notes
}

// ServiceNames returns each proxied Service as namespace/name, sorted.
func (p *Proxier) ServiceNames() []string {
	p.mu.Lock()
	names := slices.Collect(p.store.Names())
	p.mu.Unlock()
	return nameStrings(names)
}

func nameStrings(names []model.Name) []string {
	texts := make([]string, len(names))
	for i, name := range names {
		texts[i] = name.String()
	}
	slices.Sort(texts)
	return texts
}
