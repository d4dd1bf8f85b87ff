package doctor

import (
	"fmt"

	"github.com/sluice/sluice/internal/ask/checkup"
)

// The words in which checks answer.
type (
	Result  = checkup.Result
	Outcome = checkup.Outcome
	Report  = checkup.Report
)

// The verdicts.
const (
	Pass          = checkup.Pass
	Warn          = checkup.Warn
	Fail          = checkup.Fail
	CouldNotCheck = checkup.CouldNotCheck
)

func pass(format string, args ...any) Outcome {
	return Outcome{Result: Pass, Finding: fmt.Sprintf(format, args...)}
}

// orPass returns o if it has details, and otherwise a pass with another finding.
func orPass(o Outcome, format string, args ...any) Outcome {
	if len(o.Details) > 0 {
		return o
	}
	return pass(format, args...)
}
