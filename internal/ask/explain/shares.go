package explain

import (
	"fmt"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// explainShares says of each endpoint why its share is not simply an equal one.
func explainShares(endpoints []report.Endpoint, port *model.Port, verdict plan.Verdict, o model.Observed) {
	warming := o.WarmthOf(verdict.Endpoints) != nil
	for i := range endpoints {
		e := &endpoints[i]
		var why []string
		switch weight, given := port.Given[e.Address]; {
		case given && weight == 0:
			why = append(why, "weight 0 like all the others")
		case given:
			why = append(why, fmt.Sprint("weight ", weight))
		}
		if warming && o.Warmth(e.Address.Addr()) < model.FullWarmth {
			why = append(why, fmt.Sprintf("slow start at %d%%", 100*o.Warmth(e.Address.Addr())/model.FullWarmth))
		}
		if o.Load != nil {
			e.Open = o.Load(port.Protocol, e.Address).Open
			why = append(why, fmt.Sprint(e.Open, " open"))
		}
		e.Why = strings.Join(why, ", ")
	}
}
