package proxier

import (
	"strings"

	"github.com/sluice/sluice/pkg/report"
)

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
