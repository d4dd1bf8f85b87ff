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
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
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

func checkMatches(ctx context.Context, e *exam) (Outcome, error) {
	if e.nftables {
		return checkNFTables(ctx, e)
	}
	const fix = "Load the kernel module (`modprobe xt_recent` for the match recent, and so on), " +
		"or install the package that has it " +
		"or iptables' extension for it. Then restart the proxy."
	var details []string
	for _, family := range e.familiesInUse() {
		kernel, err := e.openKernel(ctx, family.name)
		if err == nil {
			err = e.safeToProbe(ctx, kernel)
		}
		if err != nil {
			return Outcome{}, err
		}
		_, degraded, err := extensions.Probe(ctx, kernel)
		if errors.Is(err, iptrestore.ErrUnsupported) {
			return Outcome{
				Result: Fail, Finding: fmt.Sprintf("For %s, %v", family.name, err),
				Consequence: "Sluice cannot write this family's rules.", Fix: fix,
			}, nil
		}
		if err != nil {
			return Outcome{}, err
		}
		for _, d := range degraded {
			details = append(details, fmt.Sprintf("%s (%s): %s", d.Feature, d.Family, d.Consequence))
		}
	}
	if len(details) == 0 {
		return pass("The kernel has every match and target that the rules use."), nil
	}
	return Outcome{
		Result:      Warn,
		Finding:     "Matches that the rules can do without are missing.",
		Details:     details,
		Consequence: "Sluice runs, with the limits listed.",
		Fix:         fix,
	}, nil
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
