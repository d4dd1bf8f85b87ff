package compare

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/plan"
)

// node is what the deliberate differences that belong to no Service depend on.
type node struct {
	// mode is kube-proxy's, and plane the data plane that Sluice would take.
	mode, plane string
	ipvs        v1alpha1.KubeProxyIPVSConfiguration
	// lacksScheduler says that Sluice has nothing like ipvs.Scheduler.
	lacksScheduler bool
	neighbours     *neighbours
}

// nodeRows are the deliberate differences that depend on the node or its settings.
// Each finds what makes it apply here, which is nothing if it does not. All are Major.
var nodeRows = []struct {
	area, change string
	// mode is the only one that has the difference, unless it is empty.
	mode string
	find func(context.Context, node) ([]string, error)
}{
	{
		"The schedulers `lblc`, `lblcr`, `dh`, `fo`, `ovf` and `twos`",
		"Sluice takes the endpoints in turn", plan.ModeIPVS, lackingScheduler,
	},
	{
		"`tcpTimeout`, `tcpFinTimeout`, `udpTimeout`",
		"idle connections end by conntrack's time-outs", plan.ModeIPVS, ipvsTimeouts,
	},
	{
		"A firewall in mode ipvs",
		"Service traffic passes FORWARD in place of INPUT and OUTPUT, so these may drop more of it, or less",
		plan.ModeIPVS, dropping.causes,
	},
	{
		"NOTRACK in mode ipvs",
		"Sluice cannot serve packets that these keep from conntrack", plan.ModeIPVS, untracking.causes,
	},
	{
		"Other programs' nat rules",
		"Sluice translates first, so these may no longer see Service traffic", "", earlyNAT,
	},
	{
		"A rollback from another mode's data plane",
		"kube-proxy deletes Sluice's rules before it writes its own, and new connections fail meanwhile",
		"", rollbackGap,
	},
	{
		"Rules of another mode or backend",
		"Sluice deletes these, which may steer traffic now", "", leftovers,
	},
}

// affected returns the nodeRows that apply.
func (n node) affected(ctx context.Context) (found []Affected, _ error) {
	for _, row := range nodeRows {
		if row.mode != "" && row.mode != n.mode {
			continue
		}
		causes, err := row.find(ctx, n)
		if err != nil {
			return nil, fmt.Errorf("check %q: %w", strings.ReplaceAll(row.area, "`", ""), err)
		}
		slices.Sort(causes)
		if len(causes) > 0 {
			found = append(found, Affected{
				Area: row.area, Change: row.change, Impact: Major, Services: []string{}, Causes: slices.Compact(causes),
			})
		}
	}
	return found, nil
}

func lackingScheduler(_ context.Context, n node) ([]string, error) {
	if !n.lacksScheduler {
		return nil, nil
	}
	return []string{"ipvs.scheduler is " + n.ipvs.Scheduler}, nil
}

func ipvsTimeouts(_ context.Context, n node) (set []string, _ error) {
	for name, timeout := range map[string]time.Duration{
		"tcpTimeout":    n.ipvs.TCPTimeout.Duration,
		"tcpFinTimeout": n.ipvs.TCPFinTimeout.Duration,
		"udpTimeout":    n.ipvs.UDPTimeout.Duration,
	} {
		if timeout > 0 {
			set = append(set, fmt.Sprintf("ipvs.%s is %v", name, timeout))
		}
	}
	return set, nil
}

func (s search) causes(ctx context.Context, n node) ([]string, error) {
	return n.neighbours.find(ctx, s)
}

// earlyNAT finds nothing where both proxies are on iptables: they use the same jumps.
func earlyNAT(ctx context.Context, n node) ([]string, error) {
	if n.mode == plan.ModeIPTables && n.plane == planes.IPTables {
		return nil, nil
	}
	return n.neighbours.find(ctx, translating)
}

func rollbackGap(_ context.Context, n node) ([]string, error) {
	if (n.mode == plan.ModeNFTables) == (n.plane == planes.NFTables) {
		return nil, nil
	}
	return []string{fmt.Sprintf("mode %s on the %s data plane", n.mode, n.plane)}, nil
}

func leftovers(ctx context.Context, n node) ([]string, error) { return n.neighbours.leftovers(ctx) }
