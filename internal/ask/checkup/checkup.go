// Package checkup holds what "sluice doctor" finds. Unlike the checks it builds on
// any system, so that the kubectl plugin can merge the nodes' reports.
package checkup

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

// MaxDetails keeps a fault that thousands of objects share to a screenful.
const MaxDetails = 20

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
	// Nodes are those that had this outcome, in a merged report.
	Nodes []string `json:"nodes,omitempty"`
}

// Report is the outcome of a run.
type Report struct {
	Node string `json:"node,omitempty"`
	// SettingsFrom says whose settings the checks went by.
	SettingsFrom string `json:"settingsFrom,omitempty"`
	// Nodes takes the place of both in a merged report.
	Nodes  []string  `json:"nodes,omitempty"`
	Checks []Outcome `json:"checks"`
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

// Merge adds a node's outcomes. A finding that nodes share stands once, and so do
// all the passes of a check.
func (r *Report) Merge(node string, outcomes ...Outcome) {
	r.Nodes = append(r.Nodes, node)
	for _, o := range outcomes {
		i := slices.IndexFunc(r.Checks, o.alike)
		if i < 0 {
			i = len(r.Checks)
			for j, other := range r.Checks {
				if other.Check == o.Check {
					i = j + 1
				}
			}
			r.Checks = slices.Insert(r.Checks, i, o)
		}
		merged := &r.Checks[i]
		merged.Nodes = append(merged.Nodes, node)
		if merged.Finding != o.Finding {
			merged.Finding = "Passed, with findings that differ by node."
		}
	}
}

func (o Outcome) alike(other Outcome) bool {
	return o.Check == other.Check && o.Result == other.Result &&
		(o.Result == Pass || o.Finding == other.Finding && slices.Equal(o.Details, other.Details))
}

// Abridge cuts a list short at MaxDetails.
func Abridge(details []string) []string {
	if len(details) <= MaxDetails {
		return details
	}
	return append(slices.Clone(details[:MaxDetails]), fmt.Sprintf("and %d more", len(details)-MaxDetails))
}
