package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/dataplane/takeover"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// findBackend returns the backend that the proxy writes to, or would.
func (e *exam) findBackend(ctx context.Context) (iptrestore.Backend, error) {
	if e.chosenBackend != "" {
		return e.chosenBackend, nil
	}
	if e.mode != "" {
		return running.Backend(ctx)
	}
	backend, _, err := host.DetectBackend(ctx)
	return backend, err
}

// mayReadRules tells a node without the kubelet's hint from one whose rules
// are closed to this process, which detection treats alike.
func mayReadRules(ctx context.Context) error {
	for _, backend := range host.Backends {
		if _, err := host.Chains(ctx, backend, ipfamily.IPv4, rules.Mangle); errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	return nil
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
		return pass("The proxy's backend is %s; no kubelet has marked either as its own.", inUse), mayReadRules(ctx)
	case kubelets == inUse:
		return pass("The proxy's backend is %s, like the kubelet's.", inUse), nil
	}
	return Outcome{
		Result:  Fail,
		Finding: fmt.Sprintf("The proxy's backend is %s, but the kubelet's is %s.", inUse, kubelets),
		Consequence: "Packets pass through both, and neither sees the other's chains: " +
			"the network plugin's and the firewall's rules can drop or mistranslate Service traffic.",
		Fix: fmt.Sprintf("Start Sluice with --iptables-backend=%s, or with none, "+
			"then run `sluice --cleanup --iptables-backend=%s` on this node.",
			kubelets, inUse),
	}, nil
}

func checkLeftovers(ctx context.Context, e *exam) (Outcome, error) {
	inUse := planes.NFTables
	if !e.nftables {
		backend, err := e.backend()
		if err != nil {
			return Outcome{}, err
		}
		inUse = string(backend)
	}
	// Sluice reports in its status on what it drains.
	usesIPVS := e.mode == plan.ModeIPVS && e.status == nil || e.status != nil && e.status.Drain != nil
	leftovers, err := takeover.Leftovers(ctx, takeover.InUse{Backend: inUse, IPVS: usesIPVS})
	if len(leftovers) == 0 {
		return pass("No Service rules are left outside the %s backend.", inUse), err
	}
	outcome := Outcome{
		Result:  Fail,
		Finding: fmt.Sprintf("The proxy's backend is %s, but there are Service rules elsewhere.", inUse),
		Consequence: "The kernel still obeys them, and nobody updates them: " +
			"they send connections to endpoints that are long gone.",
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
