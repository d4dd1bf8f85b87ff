package doctor

import (
	"context"
	"fmt"
)

// checkOtherProxy goes by the processes that it sees, and by what a running
// Sluice has found: in a pod, that is all there is to go by.
func checkOtherProxy(_ context.Context, e *exam) (Outcome, error) {
	outcome := Outcome{
		Result:      Fail,
		Consequence: "Two proxies undo each other's rules, and connections go astray.",
		Fix:         "Stop one of them. During a rolling update with maxSurge, wait for the old pod to end.",
	}
	switch {
	case e.status != nil && e.status.OtherProxy != nil:
		other := e.status.OtherProxy
		outcome.Finding = fmt.Sprintf("Another proxy is at work beside Sluice: %s.", other)
		if other.Waiting {
			outcome.Consequence = "Sluice writes nothing, and is not ready, until the other has left."
		}
	case len(e.proxies) > 1:
		outcome.Finding, outcome.Details = "Several proxies run on this node.", e.proxies
	default:
		return pass("No second proxy is seen."), nil
	}
	return outcome, nil
}
