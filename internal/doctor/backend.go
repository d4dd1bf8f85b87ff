package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/report"
	"github.com/sluice/sluice/internal/rules"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// findBackend returns the backend that the proxy writes to, or would.
func (e *exam) findBackend(ctx context.Context) (iptrestore.Backend, error) {
	if e.chosenBackend != "" {
		return e.chosenBackend, nil
	}
	// A running proxy chose at its start, perhaps before the kubelet left a hint.
	if e.mode == modeIPTables {
		withRules := slices.DeleteFunc(slices.Clone(host.Backends), func(b iptrestore.Backend) bool { return !hasServiceRules(ctx, b) })
		if len(withRules) == 1 {
			return withRules[0], nil
		}
	}
	backend, _, err := host.DetectBackend(ctx)
	return backend, err
}

// hasServiceRules is false for a backend that cannot be read; the check for
// leftover rules reports that.
func hasServiceRules(ctx context.Context, backend iptrestore.Backend) bool {
	return slices.ContainsFunc(host.Families, func(family iptrestore.Family) bool {
		kernel, err := iptrestore.Open(ctx, backend, family)
		if err != nil {
			return false
		}
		chains, _ := kernel.Chains(ctx, rules.Filter)
		return slices.Contains(chains, rules.Services)
	})
}

func checkBackend(ctx context.Context, e *exam) (Outcome, error) {
	inUse, err := e.backend()
	if err != nil {
		return Outcome{}, err
	}
	kubelets, hinted, err := host.DetectBackend(ctx)
	switch {
	case err != nil:
		return Outcome{}, err
	case !hinted:
		return pass("The proxy's backend is %s; no kubelet has marked either as its own.", inUse), nil
	case kubelets == inUse:
		return pass("The proxy's backend is %s, like the kubelet's.", inUse), nil
	}
	return Outcome{
		Result:      Fail,
		Finding:     fmt.Sprintf("The proxy's backend is %s, but the kubelet's is %s.", inUse, kubelets),
		Consequence: "Packets pass through both, and neither sees the other's chains: the network plugin's and the firewall's rules can drop or mistranslate Service traffic.",
		Fix: fmt.Sprintf("Restart the proxy with --iptables-backend=%s, or with none, then run `sluice --cleanup --iptables-backend=%s` on this node.",
			kubelets, inUse),
	}, nil
}

func checkLeftovers(ctx context.Context, e *exam) (Outcome, error) {
	inUse, err := e.backend()
	if err != nil {
		return Outcome{}, err
	}
	leftovers, err := host.Leftovers(ctx, inUse)
	if e.mode == modeNFTables { // Then that table is the running kube-proxy's.
		leftovers = slices.DeleteFunc(leftovers, func(l report.Leftover) bool { return strings.HasPrefix(l.Where, modeNFTables) })
	}
	if len(leftovers) == 0 {
		return pass("No Service rules are left outside the %s backend.", inUse), err
	}
	outcome := Outcome{
		Result:      Fail,
		Finding:     fmt.Sprintf("The proxy's backend is %s, but there are Service rules elsewhere.", inUse),
		Consequence: "The kernel still obeys them, and nobody updates them: they send connections to endpoints that are long gone.",
	}
	var remedies []string
	for _, leftover := range leftovers {
		outcome.Details = append(outcome.Details, leftover.Where)
		if !slices.Contains(remedies, leftover.Remedy) {
			remedies = append(remedies, leftover.Remedy)
		}
	}
	outcome.Fix = "See that no second proxy writes them, then " + strings.Join(remedies, "; ") + "."
	return outcome, nil
}
