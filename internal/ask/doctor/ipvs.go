package doctor

import (
	"context"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/plan"
)

// checkIPVSRollback names the steps that a return to the ipvs mode may need besides rollout undo.
func checkIPVSRollback(_ context.Context, e *exam) (Outcome, error) {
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
	case e.nftables && e.mode == plan.ModeIPVS:
		return Outcome{
			Result:  Warn,
			Finding: "The ipvs mode is served by nftables.",
			Consequence: "In a rollback, kube-proxy deletes that table before it fills IPVS, " +
				"and new connections fail for that moment.",
			Fix: "To avoid that, first run `kubectl -n kube-system set env ds/kube-proxy " +
				"SLUICE_DATAPLANE=iptables`, and then roll back with --to-revision.",
		}, nil
	}
	return pass("A rollback needs nothing else here."), nil
}
