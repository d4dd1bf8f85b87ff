package iptrestore

import (
	"fmt"
	"slices"
	"strings"
)

// Drift is a change that another program made to the Writer's chains or jumps.
type Drift struct {
	Chain Chain
	What  string // such as "was emptied", or the rule that was lost
	Kind  DriftKind
	// Flushed is true if the change came with the loss of the Writer's jumps and
	// rules all over the chain's table.
	Flushed bool
}

func (d Drift) String() string { return d.Chain.String() + " " + d.What }

// DriftKind is Drift.What without the details.
type DriftKind string

// The kinds. Each reads as the end of a sentence about a chain.
const (
	ChainDeleted DriftKind = "was deleted"
	ChainEmptied DriftKind = "was emptied"
	ChainEdited  DriftKind = "was edited"
	JumpLost     DriftKind = "lost a jump"
)

func describeDrift(chain Chain, expected, saved []string, exists bool) Drift {
	d := Drift{Chain: chain, What: "had its rules moved or repeated", Kind: ChainEdited}
	switch lost, gained := without(expected, saved), without(saved, expected); {
	case !exists:
		d.What, d.Kind = string(ChainDeleted), ChainDeleted
	case len(saved) == 0:
		d.What, d.Kind = string(ChainEmptied), ChainEmptied
	case len(lost) > 0 && len(gained) > 0:
		d.What = fmt.Sprintf("has %q in place of %q", gained[0], lost[0])
	case len(lost) > 0:
		d.What = fmt.Sprintf("lost %q", lost[0])
	case len(gained) > 0:
		d.What = fmt.Sprintf("gained %q", gained[0])
	}
	return d
}

// markFlush sets Flushed in what was found in a table that has lost its jumps,
// if most chains are empty too. The filled ones may have been written since.
func markFlush(found []Drift, filled int) {
	emptied := filter(found, func(d Drift) bool { return d.Kind == ChainEmptied || d.Kind == ChainDeleted })
	if len(emptied) <= filled {
		return
	}
	for i := range found {
		found[i].Flushed = true
	}
}

// Summarize says in one short line what happened, such as "the nat table was
// flushed". If name is not nil, it may give a chain a better name than its own,
// such as that of its purpose, or else return "".
func Summarize(found []Drift, name func(Chain) string) string {
	const shown = 3
	var flushed, parts []string
	seen := map[string]bool{}
	for _, d := range found {
		if d.Flushed {
			flushed = append(flushed, d.Chain.Table)
		} else if part := d.brief(name); !seen[part] {
			seen[part], parts = true, append(parts, part)
		}
	}
	slices.Sort(flushed)
	flushed = slices.Compact(flushed)
	switch {
	case len(flushed) == 1:
		parts = slices.Insert(parts, 0, "the "+flushed[0]+" table was flushed")
	case len(flushed) > 1:
		parts = slices.Insert(parts, 0, "the "+strings.Join(flushed, " and ")+" tables were flushed")
	}
	if len(parts) > shown {
		parts = append(parts[:shown], fmt.Sprintf("and %d more", len(parts)-shown))
	}
	return strings.Join(parts, "; ")
}

// brief is String without the text of rules.
func (d Drift) brief(name func(Chain) string) string {
	if d.Kind == JumpLost {
		return d.String()
	}
	if name != nil {
		if better := name(d.Chain); better != "" {
			return better + " " + string(d.Kind)
		}
	}
	return d.Chain.String() + " " + string(d.Kind)
}
