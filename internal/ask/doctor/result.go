package doctor

import (
	"fmt"
	"slices"
)

// Result is a check's verdict.
type Result string

// The verdicts. CouldNotCheck is not a pass: the fault may well be there.
const (
	Pass          Result = "pass"
	Warn          Result = "warn"
	Fail          Result = "fail"
	CouldNotCheck Result = "could-not-check"
)

// maxDetails keeps a fault that thousands of objects share to a screenful.
const maxDetails = 20

// Outcome is what one check found.
type Outcome struct {
	Check   string `json:"check"`
	Result  Result `json:"result"`
	Finding string `json:"finding"`
	// Details names the objects, ports or processes at fault, one each.
	Details []string `json:"details,omitempty"`
	// Consequence and Fix are empty for a pass, and only then.
	Consequence string `json:"consequence,omitempty"`
	Fix         string `json:"fix,omitempty"`
}

// Report is the outcome of a run.
type Report struct {
	Node string `json:"node"`
	// SettingsFrom says whose settings the checks went by.
	SettingsFrom string    `json:"settingsFrom"`
	Checks       []Outcome `json:"checks"`
}

// Count returns how many checks had the result.
func (r Report) Count(result Result) int {
	n := 0
	for _, o := range r.Checks {
		if o.Result == result {
			n++
		}
	}
	return n
}

func pass(format string, args ...any) Outcome {
	return Outcome{Result: Pass, Finding: fmt.Sprintf(format, args...)}
}

// orPass returns o if it has details, and otherwise a pass with another finding.
func (o Outcome) orPass(format string, args ...any) Outcome {
	if len(o.Details) > 0 {
		return o
	}
	return pass(format, args...)
}

// count words a number of things: "1 Service", "2 Services".
func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func abridge(details []string) []string {
	if len(details) <= maxDetails {
		return details
	}
	return append(slices.Clone(details[:maxDetails]), fmt.Sprintf("and %d more", len(details)-maxDetails))
}
