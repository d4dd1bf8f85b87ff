package iptrestore

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Drift is a change that another program made to the Writer's chains or jumps.
type Drift struct {
	Chain Chain
	What  string // such as "was emptied"
	// flushed is true if the change came with the loss of the Writer's jumps and
	// rules all over the chain's table.
	flushed bool
}

func (d Drift) String() string { return d.Chain.String() + " " + d.What }

// What may have become of a chain.
const chainDeleted, chainEmptied, chainEdited = "was deleted", "was emptied", "was edited"

func describeDrift(chain Chain, saved []string, exists bool) Drift {
	switch {
	case !exists:
		return Drift{Chain: chain, What: chainDeleted}
	case len(saved) == 0:
		return Drift{Chain: chain, What: chainEmptied}
	}
	return Drift{Chain: chain, What: chainEdited}
}

// markFlush sets flushed in what was found in a table that has lost its jumps,
// if most chains are empty too. The filled ones may have been written since.
func markFlush(found []Drift, filled int) {
	emptied := filter(found, func(d Drift) bool { return d.What == chainEmptied || d.What == chainDeleted })
	if len(emptied) <= filled {
		return
	}
	for i := range found {
		found[i].flushed = true
	}
}

// Summarize says in one short line what happened, such as "the nat table was
// flushed". name may give a chain a better name than its own,
// such as that of its purpose, or else return "". It may be nil.
func Summarize(found []Drift, name func(Chain) string) string {
	const shown = 3
	if name == nil {
		name = Chain.String
	}
	var flushed, parts []string
	seen := map[string]bool{}
	for _, d := range found {
		if d.flushed {
			flushed = append(flushed, d.Chain.Table)
		} else if part := cmp.Or(name(d.Chain), d.Chain.String()) + " " + d.What; !seen[part] {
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
