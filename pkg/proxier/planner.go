package proxier

import (
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Planner makes the plans that a Proxier would, without a kernel and without
// probes. It serves "sluice compare"; other modules cannot name its types.
type Planner struct{ settings *settings }

// NewPlanner fails on a Config that New would refuse.
func NewPlanner(config Config) (Planner, error) {
	s, err := newSettings(config)
	return Planner{s}, err
}

// Plan returns one family's plan for a node with these addresses.
func (p Planner) Plan(objects model.Snapshot, family ipfamily.Family, addresses []netip.Addr) *plan.Plan {
	return p.settings.plan(objects, family, addresses)
}

// Resolve returns one Service as a plan has it.
func (p Planner) Resolve(entry model.Entry, v model.Viewpoint) *model.Resolved {
	return p.settings.resolve(entry, v, nil)
}

// Owners returns each frontend that has rules, with its Service. It reads only
// the committed plans, and so holds up no write.
func (p *Proxier) Owners() []report.Owner {
	owners := []report.Owner{}
	for _, f := range p.families {
		commit := f.state().commit
		if commit == nil {
			continue
		}
		for frontend, claim := range commit.Plan.Frontends() {
			if !frontend.HealthCheck {
				owners = append(owners, report.Owner{
					Service: claim.Service.Name.String(), Family: string(commit.Plan.Node.Family),
					Address: frontend.Addr, Port: frontend.Port, Protocol: strings.ToUpper(frontend.Protocol.String()),
				})
			}
		}
	}
	return owners
}
