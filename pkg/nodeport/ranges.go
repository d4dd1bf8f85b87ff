package nodeport

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Range is the port numbers from First to Last.
type Range struct{ First, Last uint16 }

// Ranges is a set of port numbers.
type Ranges []Range

// ParseRanges reads a list such as "30080,31000-31099". It may be empty.
func ParseRanges(text string) (Ranges, error) {
	var ranges Ranges
	for item := range strings.SplitSeq(text, ",") {
		item = strings.TrimSpace(item)
		if item == "" {
			continue
		}
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
		last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
		if errFirst != nil || errLast != nil || first == 0 || first > last {
			return nil, fmt.Errorf("%q is neither a port from 1 to 65535 nor a range such as 31000-31099", item)
		}
		ranges = append(ranges, Range{uint16(first), uint16(last)})
	}
	return ranges, nil
}

// Contains reports whether one of the ranges has the port.
func (r Ranges) Contains(port uint16) bool {
	return slices.ContainsFunc(r, func(r Range) bool { return r.First <= port && port <= r.Last })
}
