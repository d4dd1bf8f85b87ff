package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// When the kernel refuses a commit, the legacy iptables-restore says only "line 5 failed",
// whether a rule was wrong or memory ran out. So does the nft one of 1.8.7 when it cannot
// send its batch. The two are told apart by a commit that the kernel has no cause to reject.

// muteTable returns the table of a commit that failed without a reason.
func muteTable(err error) (table string, mute bool) {
	e, ok := errors.AsType[*Error](err)
	if !ok {
		return "", false
	}
	return e.muteTable, e.muteTable != ""
}

// nodeFault is for a failure after which a harmless commit has failed too.
func nodeFault(failure error) error {
	const format = "%v; the kernel refuses harmless rules too, and may be short of memory"
	return &Error{Cause: CauseSystem, message: fmt.Sprintf(format, failure)}
}

// crossCheck returns the error of a write, with CauseSystem if it gives no reason and
// the table cannot even be committed unchanged.
func (s *session) crossCheck(ctx context.Context, err error) error {
	table, mute := muteTable(err)
	if !mute {
		return err
	}
	chain := Chain{table, probeChain}
	input := render([]step{{chain: chain, action: replace}, {chain: chain, action: remove}})
	if _, again := s.kernel.runRestore(ctx, command{stdin: input, timeout: s.timeout(), lock: s.lock}); again != nil {
		return nodeFault(err)
	}
	return err
}

// runTrial fills a helper chain. A refusal without a reason counts only if harmless
// rules of a larger size pass, and the trial then fails again.
func (s *session) runTrial(ctx context.Context, trial step) error {
	const emptyRulesPerRule = 6 // A rule with a large match takes as much memory.
	err := s.run(ctx, []step{trial})
	if _, mute := muteTable(err); !mute {
		return err
	}
	harmless := trial
	harmless.rules = slices.Repeat([]string{"-j RETURN"}, emptyRulesPerRule*len(trial.rules))
	if s.run(ctx, []step{harmless}) != nil {
		return nodeFault(err)
	}
	return s.run(ctx, []step{trial})
}
