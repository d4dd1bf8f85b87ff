package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/sluice/sluice/internal/dataplane/iptables/extensions"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/nftables"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

const upgradeFix = "Upgrade iptables, or run Sluice from its image, which brings its own."

// lockFileVersion is the first iptables that can be told which file to lock.
const lockFileVersion = "1.8.6"

// oldVersions says what goes wrong before a version, the worst first.
var oldVersions = []struct {
	backend     iptrestore.Backend
	before      string
	result      Result
	consequence string
}{
	{iptrestore.NFT, "1.8.3", Fail, "Its nft backend overlooks existing rules and edits the wrong ones."},
	{iptrestore.Legacy, "1.6.2", Fail,
		"Its iptables-restore takes no lock, so writes can undo other programs' changes."},
	{iptrestore.Legacy, lockFileVersion, Warn,
		"Sluice must leave the xtables lock to iptables, so changes take longer while other programs use it."},
}

// onIPTables passes a check that means nothing to a proxy on nftables.
func onIPTables(run func(context.Context, *exam) (Outcome, error)) func(context.Context, *exam) (Outcome, error) {
	return func(ctx context.Context, e *exam) (Outcome, error) {
		if e.nftables {
			return pass("The proxy uses nftables, and needs no iptables."), nil
		}
		return run(ctx, e)
	}
}

func olderThan(kernel *iptrestore.Kernel, v string) bool {
	return version.MustParseGeneric(kernel.Version()).LessThan(version.MustParseGeneric(v))
}

func (e *exam) openKernel(ctx context.Context, family ipfamily.Family) (*iptrestore.Kernel, error) {
	backend, err := e.backend()
	if err != nil {
		return nil, err
	}
	return iptrestore.Open(ctx, backend, family)
}

func checkVersion(ctx context.Context, e *exam) (Outcome, error) {
	kernel, err := e.openKernel(ctx, ipfamily.IPv4)
	if errors.Is(err, exec.ErrNotFound) && !errors.Is(err, fs.ErrPermission) {
		return Outcome{
			Result:      Fail,
			Finding:     "The iptables programs are missing.",
			Details:     []string{err.Error()},
			Consequence: "Sluice cannot start here.",
			Fix:         "Install iptables, or run Sluice from its image, which brings its own.",
		}, nil
	}
	if err != nil {
		return Outcome{}, err
	}
	outcome := pass("iptables-%s is version %s.", kernel.Backend(), kernel.Version())
	for _, old := range oldVersions {
		if old.backend == kernel.Backend() && olderThan(kernel, old.before) {
			outcome.Finding += fmt.Sprintf(" That is older than %s.", old.before)
			outcome.Result, outcome.Consequence, outcome.Fix = old.result, old.consequence, upgradeFix
			break
		}
	}
	return outcome, nil
}

// checkMatches has the kernel try what the data plane's rules use, without changing anything.
func checkMatches(ctx context.Context, e *exam) (Outcome, error) {
	probe, needed := e.probeIPTables, "match and target"
	outcome := Outcome{
		Result: Warn, Finding: "Matches that the rules can do without are missing.",
		Consequence: "Sluice runs, with the limits listed.",
		Fix: "Load the kernel module (`modprobe xt_recent` for the match recent, and so on), " +
			"or install the package that has it or iptables' extension for it. Then restart the proxy.",
	}
	if e.nftables {
		probe, needed = probeNFTables, "nftables expression"
		outcome.Finding = "Expressions that the rules can do without are missing."
		outcome.Fix = "Load the kernel modules, or install the package that has them. Then restart the proxy."
	}
	for _, family := range e.familiesInUse() {
		degraded, fault, err := probe(ctx, family.name)
		if err != nil || fault != "" {
			return Outcome{
				Result: Fail, Finding: fault, Consequence: "Sluice cannot write this family's rules.", Fix: outcome.Fix,
			}, err
		}
		for _, d := range degraded {
			outcome.Details = append(outcome.Details, fmt.Sprintf("%s (%s): %s", d.Feature, d.Family, d.Consequence))
		}
	}
	return orPass(outcome, "The kernel has every %s that the rules use.", needed), nil
}

// probeIPTables returns what the rules must do without, or the fault that keeps them from being written.
func (e *exam) probeIPTables(ctx context.Context, family ipfamily.Family) ([]report.Degradation, string, error) {
	kernel, err := e.openKernel(ctx, family)
	if err == nil {
		err = e.safeToProbe(ctx, kernel)
	}
	if err != nil {
		return nil, "", err
	}
	_, degraded, err := extensions.Probe(ctx, kernel)
	if errors.Is(err, iptrestore.ErrUnsupported) {
		return nil, fmt.Sprintf("For %s, %v", family, err), nil
	}
	return degraded, "", err
}

// probeNFTables is probeIPTables for the other data plane.
func probeNFTables(ctx context.Context, family ipfamily.Family) ([]report.Degradation, string, error) {
	plane, err := nftables.New().Open(ctx, plan.Policy{Family: family})
	if errors.Is(err, fs.ErrPermission) {
		return nil, "", err
	} else if err != nil {
		return nil, err.Error(), nil // The error is the finding.
	}
	defer plane.Close()
	return plane.Features().Degraded, "", nil
}

// safeToProbe refuses a probe that would create a table or wait for the lock.
func (e *exam) safeToProbe(ctx context.Context, kernel *iptrestore.Kernel) error {
	// Listing first also makes a missing permission show as one.
	chains, err := kernel.Chains(ctx, rules.Filter)
	if err != nil || kernel.Backend() != iptrestore.Legacy {
		return err
	}
	if len(chains) == 0 {
		return fmt.Errorf("the legacy backend has no %s filter table yet, and asking about matches would create it",
			kernel.Family())
	}
	if !olderThan(kernel, lockFileVersion) {
		return nil
	}
	_, held, err := lookAtLock(iptrestore.LockPath())
	if held {
		return fmt.Errorf("iptables %s would wait for the xtables lock, which is held", kernel.Version())
	}
	return err
}
