package doctor

import (
	"context"
	"fmt"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/plan"
)

// checkRollback names the steps that a return to kube-proxy, in any mode, needs besides rollout undo.
func checkRollback(_ context.Context, e *exam) (Outcome, error) {
	stray, err := ipvs.StrayRoutes()
	switch {
	case err != nil:
		return Outcome{}, err
	case len(stray) > 0:
		outcome := Outcome{
			Result: Fail,
			Finding: "A rollback during the drain of IPVS has left local routes to " +
				"addresses that no Service has any more.",
			Consequence: "The node takes them for its own, so it and its pods cannot reach whoever has them next.",
			Fix:         "On the node, run `ip route del local ADDRESS table local` for each, or reboot it.",
		}
		for _, addr := range stray {
			outcome.Details = append(outcome.Details, addr.String())
		}
		return outcome, nil
	case e.status != nil && e.nftables != (e.mode == plan.ModeNFTables):
		return Outcome{
			Result:  Warn,
			Finding: fmt.Sprintf("The %s mode is served by the %s data plane.", e.mode, e.status.Dataplane),
			Consequence: "After a plain `kubectl rollout undo`, kube-proxy deletes those rules before it writes " +
				"its own, and all new connections fail until it has.",
			Fix: "Roll back with `kubectl sluice swap --undo`, which first moves the node to its mode's own " +
				"data plane.",
		}, nil
	}
	return pass("A rollback needs nothing else here."), nil
}
