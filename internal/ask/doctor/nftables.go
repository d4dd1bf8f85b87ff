package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/sluice/sluice/internal/dataplane/nftables"
	"github.com/sluice/sluice/internal/plan"
)

// onIPTables passes a check that means nothing to a proxy on nftables.
func onIPTables(run func(context.Context, *exam) (Outcome, error)) func(context.Context, *exam) (Outcome, error) {
	return func(ctx context.Context, e *exam) (Outcome, error) {
		if e.nftables {
			return pass("The proxy uses nftables, and needs no iptables."), nil
		}
		return run(ctx, e)
	}
}

// checkNFTables has the kernel check the data plane's rules, in a transaction that is undone.
func checkNFTables(ctx context.Context, e *exam) (Outcome, error) {
	const fix = "Load the kernel modules, or install the package that has them. Then restart the proxy."
	var details []string
	for _, family := range e.familiesInUse() {
		plane, err := nftables.New().Open(ctx, plan.Policy{Family: family.name})
		if errors.Is(err, fs.ErrPermission) {
			return Outcome{}, err
		}
		if err != nil {
			return Outcome{ //nolint:nilerr // The error is the finding.
				Result: Fail, Finding: err.Error(), Consequence: "Sluice cannot write this family's rules.", Fix: fix,
			}, nil
		}
		for _, d := range plane.Features().Degraded {
			details = append(details, fmt.Sprintf("%s (%s): %s", d.Feature, d.Family, d.Consequence))
		}
		plane.Close()
	}
	if len(details) == 0 {
		return pass("The kernel has every nftables expression that the rules use."), nil
	}
	return Outcome{
		Result: Warn, Finding: "Expressions that the rules can do without are missing.", Details: details,
		Consequence: "Sluice runs, with the limits listed.", Fix: fix,
	}, nil
}
